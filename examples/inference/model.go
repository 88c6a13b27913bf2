package main

import (
	"fmt"
	"math"
	"math/rand/v2"
	"strings"

	"github.com/backplane/backplane/sdk"
)

// The network is two dense layers of width by width, with a ReLU after each.
const width = 128

type layer struct {
	weights, bias []float32
}

func random(rng *rand.Rand, n int, scale float32) []float32 {
	values := make([]float32, n)
	for i := range values {
		values[i] = scale * (2*rng.Float32() - 1)
	}
	return values
}

// apply is the plain Go that the devices are checked against.
func (l layer) apply(row []float32) []float32 {
	out := make([]float32, width)
	for j := range out {
		sum := float64(l.bias[j])
		for k, x := range row {
			sum += float64(x) * float64(l.weights[k*width+j])
		}
		out[j] = float32(math.Max(sum, 0))
	}
	return out
}

// sources has the kernel dense(out, in, weights, bias) for each kind of backend.
func sources(rows int) []sdk.Source {
	sizes := strings.NewReplacer("ROWS", fmt.Sprint(rows), "WIDTH", fmt.Sprint(width))
	return []sdk.Source{
		{Format: sdk.FormatGo, Funcs: map[string]sdk.KernelFunc{"dense": dense}},
		{Format: sdk.FormatCUDA, Code: []byte(sizes.Replace(`
			extern "C" __global__ void dense(float *out, const float *in, const float *weights, const float *bias) {
				unsigned i = blockIdx.x * blockDim.x + threadIdx.x, row = i / WIDTH, j = i % WIDTH;
				if (row >= ROWS) return;
				float sum = bias[j];
				for (int k = 0; k < WIDTH; k++) sum += in[row * WIDTH + k] * weights[k * WIDTH + j];
				out[i] = fmaxf(sum, 0);
			}`))},
		{Format: sdk.FormatStableHLO, Code: []byte(sizes.Replace(`
			func.func @dense(%in: tensor<ROWSxWIDTHxf32>, %weights: tensor<WIDTHxWIDTHxf32>, %bias: tensor<WIDTHxf32>) -> tensor<ROWSxWIDTHxf32> {
				%product = stablehlo.dot %in, %weights, precision = [HIGHEST, HIGHEST]
					: (tensor<ROWSxWIDTHxf32>, tensor<WIDTHxWIDTHxf32>) -> tensor<ROWSxWIDTHxf32>
				%biases = stablehlo.broadcast_in_dim %bias, dims = [1] : (tensor<WIDTHxf32>) -> tensor<ROWSxWIDTHxf32>
				%sum = stablehlo.add %product, %biases : tensor<ROWSxWIDTHxf32>
				%zero = stablehlo.constant dense<0.0> : tensor<ROWSxWIDTHxf32>
				%out = stablehlo.maximum %sum, %zero : tensor<ROWSxWIDTHxf32>
				return %out : tensor<ROWSxWIDTHxf32>
			}`))},
	}
}

func dense(w *sdk.Work) error {
	out, in := sdk.BufferArg[float32](w, 0), sdk.BufferArg[float32](w, 1)
	weights, bias := sdk.BufferArg[float32](w, 2), sdk.BufferArg[float32](w, 3)
	for i, end := w.Range(len(out)); i < end; i++ {
		row, j := i/width*width, i%width
		sum := bias[j]
		for k, x := range in[row : row+width] {
			sum += x * weights[k*width+j]
		}
		out[i] = max(sum, 0)
	}
	return nil
}
