// RUN: kina-opt %s -p kina-bufferize --split-input-file --verify-diagnostics | filecheck %s

// Only the mark makes a contraction. A row's max(a - b) has two inputs too, and stays a reduction.
// CHECK-LABEL: @largest_difference(
// CHECK-NOT:     plan.contract
// CHECK:         plan.nest inputs(%a[2, 3], %b[2, 3]) outputs(%{{.*}}[2, 3] by [1, 0]) ["maximumf"]
// CHECK:           arith.subf
// CHECK-NOT:     plan.contract
func.func @largest_difference(%a: tensor<2x3xf32>, %b: tensor<2x3xf32>) -> tensor<2xf32> {
  %least = arith.constant 0xFF800000 : f32
  %empty = tensor.empty() : tensor<2xf32>
  %start = linalg.fill ins(%least : f32) outs(%empty : tensor<2xf32>) -> tensor<2xf32>
  %y = linalg.generic {
    indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>],
    iterator_types = ["parallel", "reduction"]
  } ins(%a, %b : tensor<2x3xf32>, tensor<2x3xf32>) outs(%start : tensor<2xf32>) {
  ^bb0(%p: f32, %q: f32, %so_far: f32):
    %difference = arith.subf %p, %q : f32
    %largest = arith.maximumf %difference, %so_far : f32
    linalg.yield %largest : f32
  } -> tensor<2xf32>
  func.return %y : tensor<2xf32>
}

// -----

// CHECK-LABEL: @windows(
// CHECK-NEXT:    plan.copy source(%x[4, 3] by [2, 1] at 1)
func.func @windows(%x: tensor<10xf32>) -> tensor<4x3xf32> {
  %empty = tensor.empty() : tensor<4x3xf32>
  %y = linalg.generic {
    indexing_maps = [affine_map<(i, j) -> (i * 2 + j + 1)>, affine_map<(i, j) -> (i, j)>],
    iterator_types = ["parallel", "parallel"]
  } ins(%x : tensor<10xf32>) outs(%empty : tensor<4x3xf32>) {
  ^bb0(%element: f32, %unused: f32):
    linalg.yield %element : f32
  } -> tensor<4x3xf32>
  func.return %y : tensor<4x3xf32>
}

// -----

// CHECK-LABEL: @scatter(
// CHECK:         plan.copy source(%t[5, 2]) target(%[[TABLE:[0-9]+]][5, 2])
// CHECK-NEXT:    plan.scatter_add indices(%i[3]) updates(%u[3, 2]) table(%[[TABLE]][5, 2])
// CHECK-NOT:   func.func
func.func @scatter(%t: tensor<5x2xf32>, %i: tensor<3xi32>, %u: tensor<3x2xf32>) -> tensor<5x2xf32> {
  %y = func.call @add(%t, %i, %u) {kina.composite = {op = "scatter_add"}}
    : (tensor<5x2xf32>, tensor<3xi32>, tensor<3x2xf32>) -> tensor<5x2xf32>
  func.return %y : tensor<5x2xf32>
}
func.func private @add(tensor<5x2xf32>, tensor<3xi32>, tensor<3x2xf32>) -> tensor<5x2xf32>
  attributes {kina.composite}

// -----

// CHECK: cannot bufferize a linalg.generic that reads its output
func.func @from_a_parameter(%x: tensor<3xf32>, %start: tensor<f32>) -> tensor<f32> {
  %y = linalg.generic {
    indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> ()>], iterator_types = ["reduction"]
  } ins(%x : tensor<3xf32>) outs(%start : tensor<f32>) {
  ^bb0(%term: f32, %so_far: f32):
    %sum = arith.addf %so_far, %term : f32
    linalg.yield %sum : f32
  } -> tensor<f32>
  func.return %y : tensor<f32>
}

// -----

// CHECK: cannot bufferize kina.neg
func.func @not_lowered(%x: tensor<3xf32>) -> tensor<3xf32> {
  %y = "kina.neg"(%x) : (tensor<3xf32>) -> tensor<3xf32>
  func.return %y : tensor<3xf32>
}
