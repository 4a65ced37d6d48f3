// RUN: kina-opt %s -p 'kina-vectorize{lanes=4}' | filecheck %s
// RUN: kina-opt %s -p kina-expand-math | filecheck %s --check-prefix=MATH

// Two whole vectors, and a masked tail.
// CHECK:     scf.for
// CHECK:       vector.load {{.*}} vector<4xf32>
// CHECK:     vector.maskedload
// CHECK-NOT: linalg.generic

// MATH-NOT:  math.exp
// MATH:      func.call @exp
// MATH-NOT:  math.exp
func.func private @kernel(%memory: memref<?xf32>) {
  %x = memref.reinterpret_cast %memory to offset: [0], sizes: [9], strides: [1] : memref<?xf32> to memref<9xf32, strided<[1]>>
  linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
    ins(%x : memref<9xf32, strided<[1]>>) outs(%x : memref<9xf32, strided<[1]>>) {
  ^bb0(%element: f32, %unused: f32):
    %y = math.exp %element : f32
    linalg.yield %y : f32
  }
  func.return
}
