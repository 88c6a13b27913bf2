package stablehlo

import (
	"slices"

	"github.com/backplane/backplane/dlpack"
)

// None stands where a list has no index to give.
const None = -1

// Program returns the whole module, in the form in which it came, with a new function main that calls f.
//
// main first takes f's inputs, and then one more argument for each type in extra. It returns f's outputs. All these
// types are the [Type.Stored] ones. into has, for each output, the argument of main whose memory receives that output,
// or [None]. Such an argument must be donated to each execution.
//
// PJRT cannot be told where to put a result. But XLA writes a result over a donated argument, even over one that the
// program does not read. So an extra argument makes XLA write straight into the caller's memory.
func (f *Function) Program(extra []Type, into []int) string {
	e := &entry{into: into}
	for _, t := range slices.Concat(f.Inputs, extra) {
		e.values = append(e.values, t.Stored())
	}
	e.arguments = len(e.values)
	inputs := make([]value, len(f.Inputs))
	for i, t := range f.Inputs {
		inputs[i] = e.unpack(value(i), t)
	}
	for i, output := range e.add(operation{name: callOp, operands: inputs}, f.Outputs...) {
		e.returned = append(e.returned, e.pack(output, f.Outputs[i]))
	}
	return f.withEntry(e)
}

// entry is the function that Program adds, before it is written as text or as bytecode.
type entry struct {
	// values has the type of each value. The first ones are the arguments, and the operations' results follow.
	values     []Type
	arguments  int
	operations []operation
	returned   []value
	// into is the argument of Program.
	into []int
}

// value is an index into [entry.values].
type value int

// operation is one of StableHLO's operations, or the call of the module's own function.
type operation struct {
	name              string
	operands, results []value
	// padding is how many elements a pad adds at the end of a flat array. A negative number cuts elements off.
	padding int64
}

// These operations have attributes. A constant is always a zero of float32.
const callOp, constantOp, padOp = "call", "constant", "pad"

// aliasing is the attribute of an argument that names the result which takes the argument's memory.
const aliasing = "tf.aliasing_output"

// add appends op, and returns its results, which have the given types.
func (e *entry) add(op operation, types ...Type) []value {
	for _, t := range types {
		op.results = append(op.results, value(len(e.values)))
		e.values = append(e.values, t)
	}
	e.operations = append(e.operations, op)
	return op.results
}

func (e *entry) convert(name string, v value, to Type) value {
	return e.add(operation{name: name, operands: []value{v}}, to)[0]
}

// resize returns the flat array v, whose elements are narrower than a byte, cut or padded with zeros to count elements.
//
// It does that in float32, which holds every such element exactly. XLA's compiler for GPUs aborts on cutting packed ones.
func (e *entry) resize(v value, count int64) value {
	t := e.values[v]
	if t.Count() == count {
		return v
	}
	wide := e.convert("convert", v, TypeOf(dlpack.Float32, t.Count()))
	zero := e.add(operation{name: constantOp}, TypeOf(dlpack.Float32))[0]
	wide = e.add(operation{name: padOp, operands: []value{wide, zero}, padding: count - t.Count()}, TypeOf(dlpack.Float32, count))[0]
	return e.convert("convert", wide, Type{t.Element, []int64{count}})
}

// byByte returns the type that has all the elements in the bytes of t, with a row for each byte.
func byByte(t Type) Type { return Type{t.Element, []int64{t.Size(), int64(8 / t.DType.Bits)}} }

func flat(t Type) Type { return Type{t.Element, []int64{t.Count()}} }

// unpack turns v, which has the stored type of t, into a tensor of the type t.
func (e *entry) unpack(v value, t Type) value {
	if t.Stored().Equal(t) {
		return v
	}
	rows := e.convert("bitcast_convert", v, byByte(t))
	return e.convert("reshape", e.resize(e.convert("reshape", rows, flat(byByte(t))), t.Count()), t)
}

// pack is the inverse of unpack. Bits that are left over in the last byte become zero.
func (e *entry) pack(v value, t Type) value {
	if t.Stored().Equal(t) {
		return v
	}
	whole := e.resize(e.convert("reshape", v, flat(t)), byByte(t).Count())
	return e.convert("bitcast_convert", e.convert("reshape", whole, byByte(t)), t.Stored())
}

// receivers returns, for each argument, the result that takes its memory, or None.
func (e *entry) receivers() []int {
	results := slices.Repeat([]int{None}, e.arguments)
	for result, argument := range e.into {
		if argument != None {
			results[argument] = result
		}
	}
	return results
}

// paddings returns the attributes of a pad, each of which is a list of one number.
func (op *operation) paddings() []padding {
	return []padding{{"edge_padding_low", 0}, {"edge_padding_high", op.padding}, {"interior_padding", 0}}
}

type padding struct {
	name     string
	elements int64
}

var paddingType = TypeOf(dlpack.Int64, 1)
