// RUN: %python %S/Inputs/gemm_kernels.py f32 avx512f avx2 fma | mlir-opt | filecheck %s

// The tile is six rows of four vectors, and stays in registers over an unrolled loop.
// CHECK-LABEL: llvm.func hidden @kina_tile_along_rows_f32(
// CHECK:       %{{\w+}}:25 = scf.for
// CHECK-COUNT-96: vector.fma {{.*}} : vector<16xf32>
// CHECK-NOT:   llvm.store
// CHECK:       scf.yield

// B in place is read by a loop over columns, around the loop over the depth.
// CHECK-LABEL: llvm.func hidden @kina_tiles_across_f32(
// CHECK:       scf.for %{{\w+}} = %{{\w+}} to %arg2
// CHECK:       %{{\w+}}:24 = scf.for

// Operands have only a half type's alignment, and the end of a row is read under a mask.
// CHECK-LABEL: llvm.func hidden @kina_dots_f32(
// CHECK:       llvm.load {{.*}} {alignment = 2 : i64} : !llvm.ptr -> vector<16xf32>
// CHECK:       %[[LIVE:\w+]] = vector.create_mask
// CHECK:       llvm.intr.masked.load %{{\w+}}, %[[LIVE]]
