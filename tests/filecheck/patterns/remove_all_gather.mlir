// RUN: PATTERN=RemoveAllGather | filecheck %s

// It changes nothing.
%x = pd_op.data() {name = "same"} : tensor<4x4xf32>
%0 = pd_op.all_gather(%x) {nranks = 1} : tensor<4x4xf32>
%1 = pd_op.add(%0, %x) : tensor<4x4xf32>
pir.shadow_output(%1) {output_name = "y"}

// CHECK-LABEL: name = "same"
// CHECK-NEXT: pd_op.add(%same, %same)

// -----

// Without the copy, the write would reach the other output.
%x = pd_op.data() {name = "written"} : tensor<4x4xf32>
%0 = pd_op.all_gather(%x) {nranks = 1} : tensor<4x4xf32>
%1 = pd_op.relu_(%0) : tensor<4x4xf32>
pir.shadow_output(%0) {output_name = "changed"}
pir.shadow_output(%x) {output_name = "unchanged"}

// CHECK-LABEL: name = "written"
// CHECK-NEXT: %0 = pd_op.all_gather(%written)
// CHECK-NEXT: pd_op.relu_(%0)

// -----

// Paddle's older name counts too.
%x = pd_op.data() {name = "older"} : tensor<4x4xf32>
%0 = pd_op.c_allgather(%x) {nranks = 1} : tensor<4x4xf32>
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "older"
// CHECK-NEXT: pir.shadow_output(%older)

// -----

// Two ranks really gather.
%x = pd_op.data() {name = "two"} : tensor<4x4xf32>
%0 = pd_op.all_gather(%x) {nranks = 2} : tensor<8x4xf32>
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "two"
// CHECK-NEXT: pd_op.all_gather(%two)

// -----

// The type of an empty tensor does not show that ranks wait for each other.
%x = pd_op.data() {name = "empty"} : tensor<0xf32>
%0 = pd_op.all_gather(%x) {nranks = 2} : tensor<0xf32>
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "empty"
// CHECK-NEXT: pd_op.all_gather(%empty)
