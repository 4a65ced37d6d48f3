// RUN: kina-opt %s -p kina-transpose-convolutions | filecheck %s

// Each of 8 windows has 3 taps of 4 channels. The cotangent is padded, and read through windows.
// CHECK-LABEL: @unit_stride(
// CHECK:         kina.concat {{.*}} -> tensor<12x5xf32>
// CHECK:         kina.windows {{.*}} -> tensor<10x3x5xf32>
// CHECK:         kina.flip
// CHECK:         kina.matmul {{.*}} : (tensor<10x15xf32>, tensor<15x4xf32>) -> tensor<10x4xf32>
// CHECK-NOT:     kina.overlap_add
func.func @unit_stride(%t: tensor<8x5xf32>, %w: tensor<5x12xf32>) -> tensor<10x4xf32> {
  %p = kina.matmul %t, %w : (tensor<8x5xf32>, tensor<5x12xf32>) -> tensor<8x12xf32>
  %windows = kina.reshape %p : tensor<8x12xf32> to tensor<8x3x4xf32>
  %x = kina.overlap_add %windows axis <0> stride <1> dilation <1> : (tensor<8x3x4xf32>) -> tensor<10x4xf32>
  func.return %x : tensor<10x4xf32>
}

// Even positions are reached by two taps, and odd ones by one.
// CHECK-LABEL: @two_phases(
// CHECK:         kina.matmul {{.*}} : (tensor<9x10xf32>, tensor<10x4xf32>)
// CHECK:         kina.matmul {{.*}} : (tensor<9x5xf32>, tensor<5x4xf32>)
// CHECK:         kina.concat {{.*}} -> tensor<9x2x4xf32>
// CHECK-NOT:     kina.overlap_add
func.func @two_phases(%t: tensor<8x5xf32>, %w: tensor<5x12xf32>) -> tensor<17x4xf32> {
  %p = kina.matmul %t, %w : (tensor<8x5xf32>, tensor<5x12xf32>) -> tensor<8x12xf32>
  %windows = kina.reshape %p : tensor<8x12xf32> to tensor<8x3x4xf32>
  %x = kina.overlap_add %windows axis <0> stride <2> dilation <1> : (tensor<8x3x4xf32>) -> tensor<17x4xf32>
  func.return %x : tensor<17x4xf32>
}

// Windows that do not overlap are no larger than their sum.
// CHECK-LABEL: @apart(
// CHECK:         kina.overlap_add
func.func @apart(%t: tensor<8x5xf32>, %w: tensor<5x3xf32>) -> tensor<24xf32> {
  %windows = kina.matmul %t, %w : (tensor<8x5xf32>, tensor<5x3xf32>) -> tensor<8x3xf32>
  %x = kina.overlap_add %windows axis <0> stride <3> dilation <1> : (tensor<8x3xf32>) -> tensor<24xf32>
  func.return %x : tensor<24xf32>
}
