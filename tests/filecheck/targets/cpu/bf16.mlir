// RUN: kina-opt %s -p kina-lower-bf16 | filecheck %s

// CHECK:     @kernel(%{{.*}}: memref<?xi16>,
// CHECK-NOT: bf16
// CHECK:       arith.shli
// CHECK-NOT: bf16
// CHECK:       arith.mulf
// CHECK-NOT: bf16
// CHECK:       arith.trunci %{{.*}} : i32 to i16
// CHECK-NOT: bf16
func.func private @kernel(%x: memref<?xbf16>, %i: index) {
  %stored = memref.load %x[%i] : memref<?xbf16>
  %wide = arith.extf %stored : bf16 to f32
  %square = arith.mulf %wide, %wide : f32
  %rounded = arith.truncf %square : f32 to bf16
  memref.store %rounded, %x[%i] : memref<?xbf16>
  func.return
}
