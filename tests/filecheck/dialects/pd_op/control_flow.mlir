// RUN: ROUNDTRIP

// Both branches read an outer value.
%x = pd_op.data() {name = "x"} : tensor<4xf32>
%flag = pd_op.data() {name = "flag"} : tensor<1xi1>
%chosen = pd_op.if(%flag) : tensor<4xf32> ({
  %positive = pd_op.relu(%x) : tensor<4xf32>
  pir.yield(%positive)
}, {
  pir.yield(%x)
})

// CHECK:      [[chosen:%[0-9]+]] = pd_op.if(%flag) : tensor<4xf32> ({
// CHECK-NEXT:   [[positive:%[0-9]+]] = pd_op.relu(%x) : tensor<4xf32>
// CHECK-NEXT:   pir.yield([[positive]])
// CHECK-NEXT: }, {
// CHECK-NEXT:   pir.yield(%x)
// CHECK-NEXT: })

// A loop's region yields the condition, then the values.
%last = pd_op.while(%flag, %chosen) : tensor<4xf32> ({
^bb0(%value: tensor<4xf32>):
  %next = pd_op.square(%value) : tensor<4xf32>
  %again = pd_op.any(%next) {keepdim = true} : tensor<1xi1>
  pir.yield(%again, %next)
})

// CHECK:      pd_op.while(%flag, [[chosen]]) : tensor<4xf32> ({
// CHECK-NEXT: ^bb0([[value:%[0-9]+]]: tensor<4xf32>):
// CHECK-NEXT:   [[next:%[0-9]+]] = pd_op.square([[value]]) : tensor<4xf32>
// CHECK-NEXT:   [[again:%[0-9]+]] = pd_op.any([[next]]) {keepdim = true} : tensor<1xi1>
// CHECK-NEXT:   pir.yield([[again]], [[next]])
// CHECK-NEXT: })
