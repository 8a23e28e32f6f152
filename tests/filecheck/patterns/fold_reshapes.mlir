// RUN: PATTERN=FoldReshapes --check-each | filecheck %s

// The 0 that copied a size of the middle value is spelt out.
%x = pd_op.data() {name = "twice"} : tensor<4x4xf32>
%a = pd_op.full_int_array() {value = [2, 8]} : tensor<2xi64>
%0 = pd_op.reshape(%x, %a) : tensor<2x8xf32>
%b = pd_op.full_int_array() {value = [0, 2, 4]} : tensor<3xi64>
%1 = pd_op.reshape(%0, %b) : tensor<2x2x4xf32>
pir.shadow_output(%1) {output_name = "y"}

// CHECK-LABEL: name = "twice"
// CHECK: [[SHAPE:%[0-9]+]] = pd_op.full_int_array() {value = [2, 2, 4]}
// CHECK-NEXT: pd_op.reshape(%twice, [[SHAPE]])

// -----

// The source changes in between.
%x = pd_op.data() {name = "written"} : tensor<4x4xf32>
%a = pd_op.full_int_array() {value = [2, 8]} : tensor<2xi64>
%0 = pd_op.reshape(%x, %a) : tensor<2x8xf32>
%w = pd_op.relu_(%x) : tensor<4x4xf32>
%b = pd_op.full_int_array() {value = [0, 2, 4]} : tensor<3xi64>
%1 = pd_op.reshape(%0, %b) : tensor<2x2x4xf32>
pir.shadow_output(%1) {output_name = "y"}

// CHECK-LABEL: name = "written"
// CHECK: [[MIDDLE:%[0-9]+]] = pd_op.reshape(%written
// CHECK: pd_op.reshape([[MIDDLE]],
