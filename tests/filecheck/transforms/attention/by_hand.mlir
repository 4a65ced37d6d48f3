// RUN: kina-opt %s -p kina-recognise-attention | filecheck %s
// RUN: kina-opt %s -p kina-decompose-attention | filecheck %s --check-prefix=PLAIN

// CHECK-LABEL: @written_out(
// CHECK-NEXT:    %result, {{.*}} = kina.attention %q, %k, %v inputs() :
// CHECK-NEXT:    ^{{.*}}(%[[PRODUCT:\w+]]: tensor<f32>,
// CHECK-NEXT:      %[[CAPPED:.*]] = kina.tanh %[[PRODUCT]] : tensor<f32>
// CHECK-NEXT:      kina.yield %[[CAPPED]]
// CHECK-NEXT:    }
// CHECK-NEXT:    func.return %result
func.func @written_out(%q: tensor<2x4xf32>, %k: tensor<3x4xf32>, %v: tensor<3x5xf32>) -> tensor<2x5xf32> {
  %keys = kina.transpose %k by <1, 0> : (tensor<3x4xf32>) -> tensor<4x3xf32>
  %products = kina.matmul %q, %keys : (tensor<2x4xf32>, tensor<4x3xf32>) -> tensor<2x3xf32>
  %scores = kina.tanh %products : tensor<2x3xf32>
  %peak = kina.max %scores over <1> : (tensor<2x3xf32>) -> tensor<2xf32>
  %peak_column = kina.reshape %peak : tensor<2xf32> to tensor<2x1xf32>
  %peaks = kina.broadcast %peak_column : tensor<2x1xf32> to tensor<2x3xf32>
  %shifted = kina.sub %scores, %peaks : tensor<2x3xf32>
  %powers = kina.exp %shifted : tensor<2x3xf32>
  %total = kina.sum %powers over <1> : (tensor<2x3xf32>) -> tensor<2xf32>
  %total_column = kina.reshape %total : tensor<2xf32> to tensor<2x1xf32>
  %totals = kina.broadcast %total_column : tensor<2x1xf32> to tensor<2x3xf32>
  %weights = kina.div %powers, %totals : tensor<2x3xf32>
  %result = kina.matmul %weights, %v : (tensor<2x3xf32>, tensor<3x5xf32>) -> tensor<2x5xf32>
  func.return %result : tensor<2x5xf32>
}

// The scores are F32, and the weights are rounded to the dtype of the result.
// PLAIN-LABEL: @one_op(
// PLAIN:         %[[BIAS:.*]] = kina.broadcast %bias
// PLAIN:         %[[PRODUCTS:.*]] = kina.matmul {{.*}} -> tensor<2x3xf32>
// PLAIN-NEXT:    %[[SCORES:.*]] = kina.add %[[PRODUCTS]], %[[BIAS]]
// PLAIN-NEXT:    kina.max %[[SCORES]] over <1>
// PLAIN:         kina.exp
// PLAIN:         %[[WEIGHTS:.*]] = kina.cast {{.*}} to tensor<2x3xbf16>
// PLAIN-NEXT:    kina.matmul %[[WEIGHTS]], %k
// PLAIN-NOT:     kina.attention
func.func @one_op(%q: tensor<2x4xbf16>, %k: tensor<3x4xbf16>, %bias: tensor<1x3xf32>) -> tensor<2x4xbf16> {
  %result, %peak, %total = kina.attention %q, %k, %k inputs(%bias)
      : (tensor<2x4xbf16>, tensor<3x4xbf16>, tensor<3x4xbf16>, tensor<1x3xf32>) -> (tensor<2x4xbf16>, tensor<2xf32>, tensor<2xf32>) {
  ^bb0(%product: tensor<f32>, %query: tensor<i32>, %key: tensor<i32>, %added: tensor<f32>):
    %score = kina.add %product, %added : tensor<f32>
    kina.yield %score : tensor<f32>
  }
  func.return %result : tensor<2x4xbf16>
}
