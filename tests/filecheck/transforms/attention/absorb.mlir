// RUN: kina-opt %s -p kina-absorb-attention-inputs | filecheck %s

// A mask made from iotas moves into the region, where the iotas are the two positions.
// CHECK-LABEL: @causal(
// CHECK-NOT:     50x50
// CHECK:         kina.attention %x, %x, %x inputs() :
// CHECK-NEXT:    ^{{.*}}(%{{\w+}}: tensor<f32>, %[[QUERY:\w+]]: tensor<i32>, %[[KEY:\w+]]: tensor<i32>):
// CHECK:           kina.le %[[KEY]], %[[QUERY]]
func.func @causal(%x: tensor<50x8xf32>) -> tensor<50x8xf32> {
  %rows = kina.iota axis <0> : tensor<50x50xi32>
  %columns = kina.iota axis <1> : tensor<50x50xi32>
  %mask = kina.le %columns, %rows : tensor<50x50xi32>
  %result, %peak, %total = kina.attention %x, %x, %x inputs(%mask)
      : (tensor<50x8xf32>, tensor<50x8xf32>, tensor<50x8xf32>, tensor<50x50xi1>) -> (tensor<50x8xf32>, tensor<50xf32>, tensor<50xf32>) {
  ^bb0(%product: tensor<f32>, %query: tensor<i32>, %key: tensor<i32>, %seen: tensor<i1>):
    %hidden = kina.full <-inf> : tensor<f32>
    %score = kina.where %seen, %product, %hidden : (tensor<i1>, tensor<f32>, tensor<f32>) -> tensor<f32>
    kina.yield %score : tensor<f32>
  }
  func.return %result : tensor<50x8xf32>
}
