// The probe kernels that docs/vendors.md specifies.
module {
  func.func @bp_empty() {
    return
  }

  func.func @bp_iota(%start: tensor<ui32>) -> tensor<1024xui32> {
    %index = stablehlo.iota dim = 0 : tensor<1024xui32>
    %starts = stablehlo.broadcast_in_dim %start, dims = [] : (tensor<ui32>) -> tensor<1024xui32>
    %out = stablehlo.add %index, %starts : tensor<1024xui32>
    return %out : tensor<1024xui32>
  }

  func.func @bp_axpy(%y: tensor<1024xf32>, %x: tensor<1024xf32>, %a: tensor<f32>) -> tensor<1024xf32> {
    %as = stablehlo.broadcast_in_dim %a, dims = [] : (tensor<f32>) -> tensor<1024xf32>
    %ax = stablehlo.multiply %as, %x : tensor<1024xf32>
    %out = stablehlo.add %y, %ax : tensor<1024xf32>
    return %out : tensor<1024xf32>
  }

  func.func @bp_scalars(%a: tensor<1xi8>, %b: tensor<1xi64>, %c: tensor<1xui16>, %d: tensor<1xf64>, %e: tensor<1xi32>, %f: tensor<1xf32>) -> tensor<6xf64> {
    %0 = stablehlo.convert %a : (tensor<1xi8>) -> tensor<1xf64>
    %1 = stablehlo.convert %b : (tensor<1xi64>) -> tensor<1xf64>
    %2 = stablehlo.convert %c : (tensor<1xui16>) -> tensor<1xf64>
    %4 = stablehlo.convert %e : (tensor<1xi32>) -> tensor<1xf64>
    %5 = stablehlo.convert %f : (tensor<1xf32>) -> tensor<1xf64>
    %out = stablehlo.concatenate %0, %1, %2, %d, %4, %5, dim = 0 : (tensor<1xf64>, tensor<1xf64>, tensor<1xf64>, tensor<1xf64>, tensor<1xf64>, tensor<1xf64>) -> tensor<6xf64>
    return %out : tensor<6xf64>
  }
}
