// RUN: kinac %examples/storylm/model.kina --export decode --emit kina | kina-opt -p kina-inline,kina-destructure,kina-simplify,kina-recognise-attention | filecheck %s

// The position is an input, and its comparison with the keys' is inside the region.
// CHECK-LABEL: @decode(
// CHECK:         kina.scan
// CHECK:           kina.attention {{.*}} : (tensor<4x1x32xf32>, tensor<4x64x32xf32>, tensor<4x64x32xf32>, tensor<1x1x1xi32>)
// CHECK:             kina.le
// CHECK-NOT:     kina.attention
// CHECK-NOT:     kina.max
