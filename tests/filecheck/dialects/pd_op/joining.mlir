// RUN: ROUNDTRIP

// CHECK:      !list0 = !pir.list<[tensor<2x4xf32>, tensor<2x2xf32>]>
// CHECK-NEXT: !list1 = !pir.list<[tensor<2x4xf32>, tensor<2x4xf32>]>
// CHECK-NEXT: !list2 = !pir.list<[tensor<2x3xf32>, tensor<2x3xf32>]>

// Joining along a dimension.
%a = pd_op.data() {name = "a"} : tensor<2x4xf32>
%b = pd_op.data() {name = "b"} : tensor<2x2xf32>
%parts = pir.combine(%a, %b) : !pir.list<[tensor<2x4xf32>, tensor<2x2xf32>]>
%axis = pd_op.full() {value = 1} : tensor<1xi64>
%joined = pd_op.concat(%parts, %axis) : tensor<2x6xf32>
%dparts = pd_op.concat_grad(%parts, %joined, %axis) : !pir.list<[tensor<2x4xf32>, tensor<2x2xf32>]>

// CHECK:      [[parts:%[0-9]+]] = pir.combine(%a, %b) : !list0
// CHECK-NEXT: [[axis:%[0-9]+]] = pd_op.full() {value = 1} : tensor<1xi64>
// CHECK-NEXT: [[joined:%[0-9]+]] = pd_op.concat([[parts]], [[axis]]) : tensor<2x6xf32>
// CHECK-NEXT: pd_op.concat_grad([[parts]], [[joined]], [[axis]]) : !list0

// Joining along a new dimension.
%c = pd_op.data() {name = "c"} : tensor<2x4xf32>
%pair = pir.combine(%a, %c) : !pir.list<[tensor<2x4xf32>, tensor<2x4xf32>]>
%stacked = pd_op.stack(%pair) {axis = -1} : tensor<2x4x2xf32>
%dpair = pd_op.stack_grad(%pair, %stacked) {axis = -1} : !pir.list<[tensor<2x4xf32>, tensor<2x4xf32>]>

// CHECK:      [[pair:%[0-9]+]] = pir.combine(%a, %c) : !list1
// CHECK-NEXT: [[stacked:%[0-9]+]] = pd_op.stack([[pair]]) {axis = -1} : tensor<2x4x2xf32>
// CHECK-NEXT: pd_op.stack_grad([[pair]], [[stacked]]) {axis = -1} : !list1

// Cutting, by sizes or into equal pieces.
%sections = pd_op.full_int_array() {value = [-1, 2]} : tensor<2xi64>
%pieces = pd_op.split(%joined, %sections, %axis) : !pir.list<[tensor<2x4xf32>, tensor<2x2xf32>]>
%pieces_dx = pd_op.split_grad(%pieces, %axis) : tensor<2x6xf32>
%halves = pd_op.split_with_num(%joined, %axis) {num = 2} : !pir.list<[tensor<2x3xf32>, tensor<2x3xf32>]>
%halves_dx = pd_op.split_with_num_grad(%halves, %axis) : tensor<2x6xf32>

// CHECK:      [[sections:%[0-9]+]] = pd_op.full_int_array() {value = [-1, 2]} : tensor<2xi64>
// CHECK-NEXT: [[pieces:%[0-9]+]] = pd_op.split([[joined]], [[sections]], [[axis]]) : !list0
// CHECK-NEXT: pd_op.split_grad([[pieces]], [[axis]]) : tensor<2x6xf32>
// CHECK-NEXT: [[halves:%[0-9]+]] = pd_op.split_with_num([[joined]], [[axis]]) {num = 2} : !list2
// CHECK-NEXT: pd_op.split_with_num_grad([[halves]], [[axis]]) : tensor<2x6xf32>
