// RUN: OPT --cse | filecheck %s

// Equal ops become one.
%x = pd_op.data() {name = "equal"} : tensor<4x4xf32>
%v = pd_op.assign(%x) : tensor<4x4xf32>
%0 = pd_op.tanh(%v) : tensor<4x4xf32>
%1 = pd_op.tanh(%v) : tensor<4x4xf32>
%2 = pd_op.subtract(%0, %1) : tensor<4x4xf32>
pir.shadow_output(%2) {output_name = "y"}

// CHECK-LABEL: name = "equal"
// CHECK: %1 = pd_op.tanh
// CHECK-NEXT: pd_op.subtract(%1, %1)

// -----

// A write lies between them.
%x = pd_op.data() {name = "between"} : tensor<4x4xf32>
%v = pd_op.assign(%x) : tensor<4x4xf32>
%0 = pd_op.tanh(%v) : tensor<4x4xf32>
%w = pd_op.add_(%v, %x) : tensor<4x4xf32>
%1 = pd_op.tanh(%v) : tensor<4x4xf32>
%2 = pd_op.subtract(%0, %1) : tensor<4x4xf32>
pir.shadow_output(%2) {output_name = "y"}

// CHECK-LABEL: name = "between"
// CHECK: pd_op.tanh
// CHECK: pd_op.tanh

// -----

// The write goes through another name.
%x = pd_op.data() {name = "through_view"} : tensor<4x4xf32>
%v = pd_op.assign(%x) : tensor<4x4xf32>
%0 = pd_op.tanh(%v) : tensor<4x4xf32>
%alias = pd_op.share_data_(%v) : tensor<4x4xf32>
%w = pd_op.add_(%alias, %x) : tensor<4x4xf32>
%1 = pd_op.tanh(%v) : tensor<4x4xf32>
%2 = pd_op.subtract(%0, %1) : tensor<4x4xf32>
pir.shadow_output(%2) {output_name = "y"}

// CHECK-LABEL: name = "through_view"
// CHECK: pd_op.tanh
// CHECK: pd_op.tanh

// -----

// One result is overwritten.
%x = pd_op.data() {name = "result_written"} : tensor<4x4xf32>
%v = pd_op.assign(%x) : tensor<4x4xf32>
%0 = pd_op.tanh(%v) : tensor<4x4xf32>
%1 = pd_op.tanh(%v) : tensor<4x4xf32>
%w = pd_op.add_(%1, %x) : tensor<4x4xf32>
%2 = pd_op.subtract(%0, %1) : tensor<4x4xf32>
pir.shadow_output(%2) {output_name = "y"}

// CHECK-LABEL: name = "result_written"
// CHECK: pd_op.tanh
// CHECK: pd_op.tanh

// -----

// A clone for backward stays.
%x = pd_op.data() {name = "recomputed"} : tensor<4x4xf32>
%v = pd_op.assign(%x) : tensor<4x4xf32>
%0 = pd_op.tanh(%v) : tensor<4x4xf32>
%1 = pd_op.tanh(%v) {bwd_recompute_id = 0, op_role = "backward"} : tensor<4x4xf32>
%2 = pd_op.subtract(%0, %1) : tensor<4x4xf32>
pir.shadow_output(%2) {output_name = "y"}

// CHECK-LABEL: name = "recomputed"
// CHECK: pd_op.tanh
// CHECK: pd_op.tanh

// -----

// Each dropout draws its own mask.
%x = pd_op.data() {name = "random"} : tensor<4x4xf32>
%p = pd_op.full() {value = 0.5} : tensor<1xf32>
%n = pir.null() : none
%0, %m = pd_op.dropout(%x, %n, %p) : tensor<4x4xf32>, tensor<4x4xui8>
%1, %k = pd_op.dropout(%x, %n, %p) : tensor<4x4xf32>, tensor<4x4xui8>
%2 = pd_op.subtract(%0, %1) : tensor<4x4xf32>
pir.shadow_output(%2) {output_name = "y"}

// CHECK-LABEL: name = "random"
// CHECK: pd_op.dropout
// CHECK: pd_op.dropout

// -----

// Other ranks count on both.
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "collective"} : tensor<4x4xf32>
  %0 = pd_op.all_reduce(%x) {group = #dist.group<#dist.mesh<[a = 2]>, [a]>} : tensor<4x4xf32>
  %1 = pd_op.all_reduce(%x) {group = #dist.group<#dist.mesh<[a = 2]>, [a]>} : tensor<4x4xf32>
  %2 = pd_op.add(%0, %1) : tensor<4x4xf32>
  pir.shadow_output(%2) {output_name = "y"}
})

// CHECK-LABEL: name = "collective"
// CHECK: pd_op.all_reduce
// CHECK: pd_op.all_reduce

// -----

// 0.0 and -0.0 are two constants.
%x = pd_op.data() {name = "zeros"} : tensor<4x4xf32>
%0 = pd_op.full() {value = 0.0} : tensor<4x4xf32>
%1 = pd_op.full() {value = -0.0} : tensor<4x4xf32>
%2 = pd_op.maximum(%0, %1) : tensor<4x4xf32>
pir.shadow_output(%2) {output_name = "y"}

// CHECK-LABEL: name = "zeros"
// CHECK: value = 0.0
// CHECK: value = -0.0

// -----

// Before pruning, equal reshards become one.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
%x = pd_op.data() {name = "reshards"} : !p
%0 = dist.reshard(%x) : !r
%1 = dist.reshard(%x) : !r
%2 = pd_op.maximum(%0, %1) : tensor<4x4xf32>
pir.shadow_output(%2) {output_name = "y"}

// CHECK-LABEL: name = "reshards"
// CHECK-NEXT: %0 = dist.reshard
// CHECK-NEXT: pd_op.maximum(%0, %0)
