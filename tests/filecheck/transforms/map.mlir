// RUN: kina-opt %s -p kina-reverse-ad | filecheck %s
// RUN: kina-opt %s -p kina-maps-to-scans | filecheck %s --check-prefix LOOP

// The sum's axis moves one on, and the shared `exp` is computed once and broadcast.
// CHECK:      %[[ONCE:.*]] = kina.exp %s : tensor<f32>
// CHECK-NEXT: %[[SUMS:.*]] = kina.sum %x over <1> : (tensor<5x3xf32>) -> tensor<5xf32>
// CHECK-NEXT: %[[EACH:.*]] = kina.broadcast %[[ONCE]] : tensor<f32> to tensor<5xf32>
// CHECK-NEXT: kina.mul %[[SUMS]], %[[EACH]] : tensor<5xf32>

// LOOP:       kina.scan(%x) length <5> carried <0>
// LOOP:         kina.sum %row over <0>
func.func @f(%x: tensor<5x3xf32>, %s: tensor<f32>) -> tensor<5xf32> {
  %ys = kina.map(%x) length <5> : (tensor<5x3xf32>) -> tensor<5xf32> {
  ^bb0(%row: tensor<3xf32>):
    %scale = kina.exp %s : tensor<f32>
    %total = kina.sum %row over <0> : (tensor<3xf32>) -> tensor<f32>
    %y = kina.mul %total, %scale : tensor<f32>
    kina.yield %y : tensor<f32>
  }
  func.return %ys : tensor<5xf32>
}
