// RUN: kina-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: expected a tensor type, but found f32
func.func @f(%scalar: f32) {
  %0 = "kina.neg"(%scalar) : (f32) -> f32
  func.return
}

// -----

// CHECK: i16 is not an element type of Kina
func.func @f(%shorts: tensor<2xi16>) {
  %0 = "kina.neg"(%shorts) : (tensor<2xi16>) -> tensor<2xi16>
  func.return
}

// -----

// CHECK: must give a run-time size for each
func.func @f(%dynamic: tensor<?xf32>) {
  %0 = "kina.neg"(%dynamic) : (tensor<?xf32>) -> tensor<?xf32>
  func.return
}

// -----

// CHECK: "far" is not a placement
func.func @f(%odd: tensor<2xf32, "far">) {
  %0 = "kina.neg"(%odd) : (tensor<2xf32, "far">) -> tensor<2xf32, "far">
  func.return
}

// -----

// CHECK: does not take I32
func.func @f(%i: tensor<2x3xi32>) {
  %0 = kina.exp %i : tensor<2x3xi32>
  func.return
}

// -----

// CHECK: expected operands of (tensor<2x3xf32>, tensor<2x3xf32>), but found (tensor<2x3xf32>, tensor<3xf32>)
func.func @f(%x: tensor<2x3xf32>, %v: tensor<3xf32>) {
  %0 = "kina.add"(%x, %v) : (tensor<2x3xf32>, tensor<3xf32>) -> tensor<2x3xf32>
  func.return
}

// -----

// CHECK: expected operands of (tensor<2x3xi1>, tensor<2x3xf32>, tensor<2x3xf32>)
func.func @f(%x: tensor<2x3xf32>, %c: tensor<i1>) {
  %0 = kina.where %c, %x, %x : (tensor<i1>, tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  func.return
}

// -----

// CHECK: expected a result of (tensor<2x3xi32>)
func.func @f(%x: tensor<2x3xf32>) {
  %0 = kina.cast %x : tensor<2x3xf32> to tensor<i32>
  func.return
}

// -----

// CHECK: -1 is not a value of U32
func.func @f() {
  %0 = kina.full <-1> : tensor<ui32>
  func.return
}

// -----

// CHECK: 0.5 is not a value of I32
func.func @f() {
  %0 = kina.full <0.5> : tensor<i32>
  func.return
}

// -----

// CHECK: takes exactly one number
func.func @f() {
  %0 = kina.full <1, 2> : tensor<2x3xi32>
  func.return
}

// -----

// CHECK: lists 2 numbers for 6 elements
func.func @f() {
  %0 = kina.constant <1, 2> : tensor<2x3xi32>
  func.return
}

// -----

// CHECK: axis 2 is out of range for rank 2
func.func @f() {
  %0 = kina.iota axis <2> : tensor<2x3xi32>
  func.return
}

// -----

// CHECK: cannot broadcast [3] to [3, 2]
func.func @f(%v: tensor<3xf32>) {
  %0 = kina.broadcast %v : tensor<3xf32> to tensor<3x2xf32>
  func.return
}

// -----

// CHECK: cannot reshape [2, 3] to [3]
func.func @f(%x: tensor<2x3xf32>) {
  %0 = kina.reshape %x : tensor<2x3xf32> to tensor<3xf32>
  func.return
}

// -----

// CHECK: must name each axis once
func.func @f(%x: tensor<2x3xf32>) {
  %0 = kina.transpose %x by <0, 0> : (tensor<2x3xf32>) -> tensor<2x3xf32>
  func.return
}

// -----

// CHECK: needs at least one part
func.func @f() {
  %0 = "kina.concat"() <{axis = #kina.int<0>}> : () -> tensor<2x3xf32>
  func.return
}

// -----

// CHECK: expected parts of
func.func @f(%x: tensor<2x3xf32>, %i: tensor<2x3xi32>) {
  %0 = kina.concat %x, %i axis <0> : (tensor<2x3xf32>, tensor<2x3xi32>) -> tensor<4x3xf32>
  func.return
}

// -----

// CHECK: the axes must increase
func.func @f(%x: tensor<2x3xf32>) {
  %0 = kina.sum %x over <1, 0> : (tensor<2x3xf32>) -> tensor<f32>
  func.return
}

// -----

// CHECK: axis 0 is empty
func.func @f(%none: tensor<0xf32>) {
  %0 = kina.max %none over <0> : (tensor<0xf32>) -> tensor<f32>
  func.return
}

// -----

// CHECK: the operands must have rank 2 or more
func.func @f(%x: tensor<2x3xf32>, %v: tensor<3xf32>) {
  %0 = kina.matmul %x, %v : (tensor<2x3xf32>, tensor<3xf32>) -> tensor<3xf32>
  func.return
}

// -----

// CHECK: expected a right operand of (tensor<3x3xf32>)
func.func @f(%x: tensor<2x3xf32>) {
  %0 = kina.matmul %x, %x : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  func.return
}

// -----

// CHECK: does not take F32
func.func @f(%s: tensor<f32>) {
  %0 = kina.check_index %s below <2> : (tensor<f32>) -> tensor<f32>
  func.return
}

// -----

// CHECK: an index must be an integer, not F32
func.func @f(%x: tensor<2x3xf32>, %s: tensor<f32>) {
  %0 = kina.gather %x[%s] : (tensor<2x3xf32>, tensor<f32>) -> tensor<3xf32>
  func.return
}

// -----

// CHECK: an index must share its table's placement
func.func @f(%x: tensor<2x3xf32>, %far: tensor<i32, #kina.device>) {
  %0 = kina.gather %x[%far] : (tensor<2x3xf32>, tensor<i32, #kina.device>) -> tensor<3xf32>
  func.return
}

// -----

// CHECK: a table must have rank 1 or more
func.func @f(%at: tensor<i32>, %s: tensor<f32>) {
  %0 = kina.gather %s[%at] : (tensor<f32>, tensor<i32>) -> tensor<f32>
  func.return
}

// -----

// CHECK: the start must have rank 0
func.func @f(%x: tensor<2x3xf32>, %i: tensor<2x3xi32>) {
  %0 = kina.slice %x[%i] axis <0> : (tensor<2x3xf32>, tensor<2x3xi32>) -> tensor<2x3xf32>
  func.return
}

// -----

// CHECK: the slice is out of range
func.func @f(%x: tensor<2x3xf32>) {
  %0 = kina.full <1> : tensor<i32>
  %1 = kina.slice %x[%0] axis <0> : (tensor<2x3xf32>, tensor<i32>) -> tensor<2x3xf32>
  func.return
}

// -----

// CHECK: expected an update of (tensor<2x3xf32>)
func.func @f(%x: tensor<2x3xf32>, %i: tensor<2x3xi32>, %at: tensor<i32>) {
  %0 = kina.update_slice %x[%at] = %i axis <0> : (tensor<2x3xf32>, tensor<i32>, tensor<2x3xi32>) -> tensor<2x3xf32>
  func.return
}

// -----

// CHECK: expected updates of (tensor<3xf32>)
func.func @f(%x: tensor<2x3xf32>, %at: tensor<i32>) {
  %0 = kina.scatter_add %x[%at] + %x : (tensor<2x3xf32>, tensor<i32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  func.return
}

// -----

// CHECK: the index must have the sizes of the tensor on every other axis
func.func @f(%i: tensor<2x3xi32>, %v: tensor<3xf32>) {
  %0 = kina.take_along_axis %v[%i] axis <0> : (tensor<3xf32>, tensor<2x3xi32>) -> tensor<2x3xf32>
  func.return
}

// -----

// CHECK: the length must not be negative
func.func @f(%v: tensor<3xf32>) {
  %0 = kina.scan(%v) length <-1> carried <1> : (tensor<3xf32>) -> tensor<3xf32> {
  ^bb0(%a: tensor<3xf32>):
    kina.yield %a : tensor<3xf32>
  }
  func.return
}

// -----

// CHECK: carries more values than it has operands
func.func @f(%v: tensor<3xf32>) {
  %0 = kina.scan(%v) length <2> carried <2> : (tensor<3xf32>) -> tensor<3xf32> {
  ^bb0(%a: tensor<3xf32>):
    kina.yield %a : tensor<3xf32>
  }
  func.return
}

// -----

// CHECK: expected operands of (tensor<5x3xf32>)
func.func @f(%x: tensor<2x3xf32>) {
  %0 = kina.scan(%x) length <5> carried <0> : (tensor<2x3xf32>) -> tensor<2x3xf32> {
  ^bb0(%a: tensor<3xf32>):
    kina.yield %a : tensor<3xf32>
  }
  func.return
}

// -----

// CHECK: expected a next carry of (tensor<3xf32>)
func.func @f(%x: tensor<2x3xf32>, %v: tensor<3xf32>) {
  %0 = kina.scan(%v) length <2> carried <1> : (tensor<3xf32>) -> tensor<3xf32> {
  ^bb0(%a: tensor<3xf32>):
    kina.yield %x : tensor<2x3xf32>
  }
  func.return
}

// -----

// CHECK: expected results of (tensor<2x3xf32>)
func.func @f(%x: tensor<2x3xf32>) {
  %0 = kina.scan(%x) length <2> carried <0> : (tensor<2x3xf32>) -> tensor<3xf32> {
  ^bb0(%a: tensor<3xf32>):
    kina.yield %a : tensor<3xf32>
  }
  func.return
}

// -----

// CHECK: the condition must be a Bool of rank 0
func.func @f(%b: tensor<2x3xi1>, %v: tensor<3xf32>) {
  %0 = kina.if %b : (tensor<2x3xi1>) -> tensor<3xf32> {
    kina.yield %v : tensor<3xf32>
  } else {
    kina.yield %v : tensor<3xf32>
  }
  func.return
}

// -----

// CHECK: a branch takes no arguments
func.func @f(%v: tensor<3xf32>, %c: tensor<i1>) {
  %0 = kina.if %c : (tensor<i1>) -> tensor<3xf32> {
  ^bb0(%a: tensor<3xf32>):
    kina.yield %v : tensor<3xf32>
  } else {
    kina.yield %v : tensor<3xf32>
  }
  func.return
}

// -----

// CHECK: expected yielded values of (tensor<3xf32>)
func.func @f(%x: tensor<2x3xf32>, %v: tensor<3xf32>, %c: tensor<i1>) {
  %0 = kina.if %c : (tensor<i1>) -> tensor<3xf32> {
    kina.yield %v : tensor<3xf32>
  } else {
    kina.yield %x : tensor<2x3xf32>
  }
  func.return
}

// -----

// CHECK: expected results of (tensor<2x3xf32>, tensor<3xf32>)
func.func @f(%x: tensor<2x3xf32>, %v: tensor<3xf32>) {
  %0, %1 = kina.destructure %x, %v : (tensor<2x3xf32>, tensor<3xf32>) -> (tensor<3xf32>, tensor<2x3xf32>)
  func.return
}

// -----

// CHECK: @missing is not a function
func.func @f(%at: tensor<i32>, %v: tensor<3xf32>) {
  %y, %g = kina.handle_reverse @missing(%v, %at) wrt <0> seeds(%v : tensor<3xf32>) : (tensor<3xf32>, tensor<i32>) -> (tensor<3xf32>, tensor<3xf32>)
  func.return
}

// -----

// CHECK: expected arguments of (tensor<3xf32>, tensor<i32>)
func.func private @g(%v: tensor<3xf32>, %at: tensor<i32>) -> tensor<3xf32> {
  func.return %v : tensor<3xf32>
}
func.func @f(%v: tensor<3xf32>) {
  %y, %g = kina.handle_reverse @g(%v) wrt <0> seeds(%v : tensor<3xf32>) : (tensor<3xf32>) -> (tensor<3xf32>, tensor<3xf32>)
  func.return
}

// -----

// CHECK: the positions must increase
func.func private @g(%v: tensor<3xf32>, %at: tensor<i32>) -> tensor<3xf32> {
  func.return %v : tensor<3xf32>
}
func.func @f(%at: tensor<i32>, %v: tensor<3xf32>) {
  %y, %g = kina.handle_reverse @g(%v, %at) wrt <0, 0> seeds(%v : tensor<3xf32>) : (tensor<3xf32>, tensor<i32>) -> (tensor<3xf32>, tensor<3xf32>)
  func.return
}

// -----

// CHECK: there is no argument 2
func.func private @g(%v: tensor<3xf32>, %at: tensor<i32>) -> tensor<3xf32> {
  func.return %v : tensor<3xf32>
}
func.func @f(%at: tensor<i32>, %v: tensor<3xf32>) {
  %y, %g = kina.handle_reverse @g(%v, %at) wrt <2> seeds(%v : tensor<3xf32>) : (tensor<3xf32>, tensor<i32>) -> (tensor<3xf32>, tensor<3xf32>)
  func.return
}

// -----

// CHECK: argument 1 is not floating
func.func private @g(%v: tensor<3xf32>, %at: tensor<i32>) -> tensor<3xf32> {
  func.return %v : tensor<3xf32>
}
func.func @f(%at: tensor<i32>, %v: tensor<3xf32>) {
  %y, %g = kina.handle_reverse @g(%v, %at) wrt <1> seeds(%v : tensor<3xf32>) : (tensor<3xf32>, tensor<i32>) -> (tensor<3xf32>, tensor<3xf32>)
  func.return
}

// -----

// CHECK: expected seeds of (tensor<3xf32>)
func.func private @g(%v: tensor<3xf32>, %at: tensor<i32>) -> tensor<3xf32> {
  func.return %v : tensor<3xf32>
}
func.func @f(%x: tensor<2x3xf32>, %at: tensor<i32>, %v: tensor<3xf32>) {
  %y, %g = kina.handle_reverse @g(%v, %at) wrt <0> seeds(%x : tensor<2x3xf32>) : (tensor<3xf32>, tensor<i32>) -> (tensor<3xf32>, tensor<3xf32>)
  func.return
}

// -----

// CHECK: expected results of (tensor<3xf32>, tensor<3xf32>)
func.func private @g(%v: tensor<3xf32>, %at: tensor<i32>) -> tensor<3xf32> {
  func.return %v : tensor<3xf32>
}
func.func @f(%at: tensor<i32>, %v: tensor<3xf32>) {
  %y, %g = kina.handle_reverse @g(%v, %at) wrt <0> seeds(%v : tensor<3xf32>) : (tensor<3xf32>, tensor<i32>) -> (tensor<3xf32>, tensor<2x3xf32>)
  func.return
}

// -----

// CHECK: the last window is out of range
func.func @f(%x: tensor<4xf32>) {
  %0 = kina.windows %x axis <0> stride <2> dilation <1> : (tensor<4xf32>) -> tensor<2x3xf32>
  func.return
}

// -----

// CHECK: sizes and steps must be positive
func.func @f(%x: tensor<4xf32>) {
  %0 = kina.windows %x axis <0> stride <0> dilation <1> : (tensor<4xf32>) -> tensor<2x3xf32>
  func.return
}

// -----

// CHECK: asks for more positions than the axis has
func.func @f(%x: tensor<4xf32>) {
  %0 = kina.argsort %x axis <0> : (tensor<4xf32>) -> tensor<5xi32>
  func.return
}
