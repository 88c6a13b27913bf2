package blas

import (
	"fmt"
	"slices"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

// operand is a tensor as a batch of matrices. Its strides are in elements.
type operand struct {
	dtype                          dlpack.DType
	batch, rows, columns           int64
	batchStep, rowStep, columnStep int64
}

func operandOf(name string, l dlpack.Layout, transpose Transpose) (operand, error) {
	shape, strides := l.Shape, l.Strides
	if len(shape) == 2 {
		shape, strides = slices.Insert(shape, 0, 1), slices.Insert(strides, 0, 0)
	}
	if len(shape) != 3 {
		return operand{}, sdk.Errorf(sdk.ErrInvalidArgument, "%s has the shape %v, and must have two or three dimensions", name, l.Shape)
	}
	o := operand{l.DType, shape[0], shape[1], shape[2], strides[0], strides[1], strides[2]}
	if o.batch == 1 || l.Len() == 0 {
		o.batchStep = 0
	}
	if o.batchStep < 0 || (!o.rowMajor() && !o.transposed().rowMajor()) {
		return o, sdk.Errorf(sdk.ErrInvalidArgument,
			"%s has the strides %v, and needs contiguous rows or columns in ascending order; CopyTo makes such a copy",
			name, strides[3-len(l.Shape):])
	}
	if transpose {
		o = o.transposed()
	}
	return o, nil
}

func (o operand) transposed() operand {
	return operand{o.dtype, o.batch, o.columns, o.rows, o.batchStep, o.columnStep, o.rowStep}
}

// rowMajor ignores the stride of a dimension that has one element or none, since that may be anything.
func (o operand) rowMajor() bool {
	return o.rows == 0 || o.columns == 0 || ((o.columns == 1 || o.columnStep == 1) && (o.rows == 1 || o.rowStep >= o.columns))
}

func (o operand) matrix() sdk.Matrix {
	m := sdk.Matrix{DType: o.dtype, BatchStride: o.batchStep}
	if !o.rowMajor() {
		o, m.ColumnMajor = o.transposed(), 1
	}
	m.Stride = max(o.columns, 1)
	if o.rows > 1 {
		m.Stride = max(m.Stride, o.rowStep)
	}
	return m
}

func (o operand) String() string {
	if o.batch == 1 {
		return fmt.Sprintf("%d×%d", o.rows, o.columns)
	}
	return fmt.Sprintf("%d of %d×%d", o.batch, o.rows, o.columns)
}
