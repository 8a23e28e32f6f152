// RUN: PATTERN=RemoveIdentityOp --check-each | filecheck %s

// It changes nothing.
%x = pd_op.data() {name = "same"} : tensor<4x4xf32>
%0 = pd_op.transpose(%x) {perm = [0, -1]} : tensor<4x4xf32>
%1 = pd_op.add(%0, %x) : tensor<4x4xf32>
pir.shadow_output(%1) {output_name = "y"}

// CHECK-LABEL: name = "same"
// CHECK-NEXT: pd_op.add(%same, %same)

// -----

// Without the copy, the write would reach the other output.
%x = pd_op.data() {name = "written"} : tensor<4x4xf32>
%0 = pd_op.transpose(%x) {perm = [0, -1]} : tensor<4x4xf32>
%1 = pd_op.relu_(%0) : tensor<4x4xf32>
pir.shadow_output(%0) {output_name = "changed"}
pir.shadow_output(%x) {output_name = "unchanged"}

// CHECK-LABEL: name = "written"
// CHECK-NEXT: %0 = pd_op.transpose(%written)
// CHECK-NEXT: pd_op.relu_(%0)

// -----

// The type is the same, but not the order.
%x = pd_op.data() {name = "square"} : tensor<4x4xf32>
%0 = pd_op.transpose(%x) {perm = [1, 0]} : tensor<4x4xf32>
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "square"
// CHECK-NEXT: pd_op.transpose(%square)

// -----

// A scale by 1.
%x = pd_op.data() {name = "one"} : tensor<4x4xf32>
%c = pd_op.full() {value = 1.0} : tensor<1xf32>
%0 = pd_op.scale(%x, %c) : tensor<4x4xf32>
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "one"
// CHECK-NOT: pd_op.scale
// CHECK: pir.shadow_output(%one)

// -----

// A scale by 2.
%x = pd_op.data() {name = "two"} : tensor<4x4xf32>
%c = pd_op.full() {value = 2.0} : tensor<1xf32>
%0 = pd_op.scale(%x, %c) : tensor<4x4xf32>
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "two"
// CHECK: pd_op.scale

// -----

// A scale by 1 that adds.
%x = pd_op.data() {name = "bias"} : tensor<4x4xf32>
%c = pd_op.full() {value = 1.0} : tensor<1xf32>
%0 = pd_op.scale(%x, %c) {bias = 1.0} : tensor<4x4xf32>
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "bias"
// CHECK: pd_op.scale

// -----

// A reshape to the shape that it has.
%x = pd_op.data() {name = "reshaped"} : tensor<4x4xf32>
%c = pd_op.full_int_array() {value = [4, -1]} : tensor<2xi64>
%0 = pd_op.reshape(%x, %c) : tensor<4x4xf32>
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "reshaped"
// CHECK-NOT: pd_op.reshape
// CHECK: pir.shadow_output(%reshaped)
