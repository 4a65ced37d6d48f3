// RUN: kina-opt %s -p kina-plan-arena | filecheck %s

// The first and the third temporary never meet.
// CHECK:      plan.arena_bytes = 128
// CHECK-NEXT: %first = plan.alloc at <0>
// CHECK-NEXT: %second = plan.alloc at <64>
// CHECK-NEXT: %third = plan.alloc at <0>
func.func @f(%x: memref<16xf32>, %y: memref<16xf32>) attributes {plan.parameters = 1} {
  %first = plan.alloc : memref<16xf32>
  %second = plan.alloc : memref<16xf32>
  %third = plan.alloc : memref<16xf32>
  plan.copy source(%x[16]) target(%first[16])
  plan.copy source(%first[16]) target(%second[16])
  plan.copy source(%second[16]) target(%third[16])
  plan.copy source(%third[16]) target(%y[16])
  func.return
}

// With a run-time size the offsets are those at typical sizes, and lifetimes say who may meet.
// CHECK:      func.func @sized
// CHECK-NEXT: %whole = plan.alloc at <0> {plan.lifetime = #kina.ints<{{.*}}>}
// CHECK-NEXT: %head = plan.alloc at <256> {plan.lifetime = #kina.ints<{{.*}}>}
func.func @sized(%x: memref<?xf32, #plan.length<"n">>, %y: memref<1xf32>) attributes {plan.parameters = 1} {
  %whole = plan.alloc : memref<?xf32, #plan.length<"n">>
  %head = plan.alloc : memref<1xf32>
  plan.copy source(%x["n"]) target(%whole["n"])
  plan.copy source(%whole[1]) target(%head[1])
  plan.copy source(%head[1]) target(%y[1])
  func.return
}
