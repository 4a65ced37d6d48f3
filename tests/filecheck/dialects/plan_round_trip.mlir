// RUN: kina-opt %s | kina-opt | filecheck %s
// RUN: kina-opt %s --print-op-generic | kina-opt | filecheck %s

func.func @f(%a: memref<48xbf16>, %b: memref<24xf32>, %i: memref<2xi32>, %c: memref<32xf32>) {
  // CHECK: plan.check_index index(%i[] at 1) <{limit = #kina.size<2>}>
  plan.check_index index(%i[] at 1) <{limit = #kina.size<2>}>
  // CHECK: %n = plan.load source(%i[] at 1) -> i32
  %n = plan.load source(%i[] by [] at 1) -> i32
  %at = arith.index_cast %n : i32 to index

  // CHECK:      plan.contract <0, 1, 1, 1> in f32 lhs(%a[8, 3] + %at * 24 below 2) {
  // CHECK:        arith.extf
  // CHECK:      } rhs(%b[3, 4] by [1, 6]) outputs(%c[8, 4]){{$}}
  plan.contract <0, 1, 1, 1> in f32 lhs(%a[8, 3] + %at * 24 below 2) {
  ^bb0(%x: bf16):
    %wide = arith.extf %x : bf16 to f32
    plan.yield %wide : f32
  } rhs(%b[3, 4] by [1, 6]) outputs(%c[8, 4] by [4, 1] at 0)

  // CHECK: plan.nest inputs(%i[2]) tables(%b[24]) outputs(%c[2] by [0]) ["addf"]
  plan.nest inputs(%i[2]) tables(%b[24]) outputs(%c[2] by [0]) ["addf"] {
  ^bb0(%k: i32, %table: memref<24xf32>):
    %position = arith.index_cast %k : i32 to index
    %element = memref.load %table[%position] : memref<24xf32>
    plan.yield %element : f32
  }

  // CHECK: plan.scatter_add indices(%i[2]) updates(%b[2, 4]) table(%c[8, 4])
  plan.scatter_add indices(%i[2]) updates(%b[2, 4]) table(%c[8, 4])
  func.return
}
