// RUN: kina-opt %s -p kina-split-reductions | filecheck %s

// CHECK: kina.reshape %x {{.*}} to tensor<16x64x8xf32>
// CHECK: kina.sum %{{.*}} over <1>
// CHECK: kina.sum %{{.*}} over <0>
func.func @columns(%x: tensor<1024x8xf32>) -> tensor<8xf32> {
  %y = kina.sum %x over <0> : (tensor<1024x8xf32>) -> tensor<8xf32>
  func.return %y : tensor<8xf32>
}
