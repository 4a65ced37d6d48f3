// RUN: kina-opt %s -p kina-order-updates,kina-elide-copies | filecheck %s

// The row that is read after the update is saved first, and then neither whole copy is needed.
// CHECK:      scf.for
// CHECK-NEXT:   plan.copy source(%carry[4]) target(%rows[4] + %i * 4 below 8)
// CHECK-NEXT:   plan.copy source(%row[4]) target(%carry[4])
// CHECK-NEXT: }
func.func @f(%row: memref<4xf32>, %carry: memref<1024xf32>, %rows: memref<32xf32>) attributes {plan.parameters = 1} {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %eight = arith.constant 8 : index
  scf.for %i = %zero to %eight step %one {
    %next = plan.alloc : memref<1024xf32>
    plan.copy source(%carry[1024]) target(%next[1024])
    plan.copy source(%row[4]) target(%next[4])
    plan.copy source(%carry[4]) target(%rows[4] + %i * 4 below 8)
    plan.copy source(%next[1024]) target(%carry[1024])
  }
  func.return
}
