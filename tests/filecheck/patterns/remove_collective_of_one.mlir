// RUN: PATTERN=RemoveCollectiveOfOne | filecheck %s

// It changes nothing.
%x = pd_op.data() {name = "same"} : tensor<4x4xf32>
%0 = pd_op.all_reduce(%x) {group = #dist.group<#dist.mesh<[a = 1]>, [a]>} : tensor<4x4xf32>
%1 = pd_op.add(%0, %x) : tensor<4x4xf32>
pir.shadow_output(%1) {output_name = "y"}

// CHECK-LABEL: name = "same"
// CHECK-NEXT: pd_op.add(%same, %same)

// -----

// Without the copy, the write would reach the other output.
%x = pd_op.data() {name = "written"} : tensor<4x4xf32>
%0 = pd_op.all_reduce(%x) {group = #dist.group<#dist.mesh<[a = 1]>, [a]>} : tensor<4x4xf32>
%1 = pd_op.relu_(%0) : tensor<4x4xf32>
pir.shadow_output(%0) {output_name = "changed"}
pir.shadow_output(%x) {output_name = "unchanged"}

// CHECK-LABEL: name = "written"
// CHECK-NEXT: %0 = pd_op.all_reduce(%written)
// CHECK-NEXT: pd_op.relu_(%0)

// -----

// Two ranks really reduce.
%x = pd_op.data() {name = "two"} : tensor<4x4xf32>
%0 = pd_op.all_reduce(%x) {group = #dist.group<#dist.mesh<[a = 2]>, [a]>} : tensor<4x4xf32>
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "two"
// CHECK-NEXT: pd_op.all_reduce(%two)

// -----

// The program does not say how large ring 3 is.
%x = pd_op.data() {name = "unknown"} : tensor<4x4xf32>
%0 = pd_op.all_reduce(%x) {ring_id = 3} : tensor<4x4xf32>
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "unknown"
// CHECK-NEXT: pd_op.all_reduce(%unknown)
