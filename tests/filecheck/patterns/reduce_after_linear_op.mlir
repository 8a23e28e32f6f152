// RUN: PATTERN=ReduceAfterLinearOp --check-each | filecheck %s

// Partials are added first, and reduced once.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
%x = pd_op.data() {name = "sum"} : !p
%z = pd_op.data() {name = "z"} : !p
%0 = dist.reshard(%x) : !r
%1 = dist.reshard(%z) : !r
%2 = pd_op.add(%0, %1) {op_dist_attr = #dist.op<#mesh, ([replicate], [replicate]) -> ([replicate])>} : !r
pir.shadow_output(%2) {output_name = "y"}

// CHECK-LABEL: name = "sum"
// CHECK: %2 = pd_op.add(%sum, %z){{.*}} : !f32_4x4_P
// CHECK-NEXT: dist.reshard(%2){{.*}} : !f32_4x4_R

// -----

// A maximum of sums is not a sum of maxima.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
%x = pd_op.data() {name = "nonlinear"} : !p
%z = pd_op.data() {name = "z"} : !p
%0 = dist.reshard(%x) : !r
%1 = dist.reshard(%z) : !r
%2 = pd_op.maximum(%0, %1) {op_dist_attr = #dist.op<#mesh, ([replicate], [replicate]) -> ([replicate])>} : !r
pir.shadow_output(%2) {output_name = "y"}

// CHECK-LABEL: name = "nonlinear"
// CHECK: pd_op.{{.*}}(%0, %1){{.*}} : !f32_4x4_R

// -----

// One reduction is needed anyway, so nothing is saved.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
%x = pd_op.data() {name = "shared"} : !p
%z = pd_op.data() {name = "z"} : !p
%0 = dist.reshard(%x) : !r
%1 = dist.reshard(%z) : !r
%2 = pd_op.add(%0, %1) {op_dist_attr = #dist.op<#mesh, ([replicate], [replicate]) -> ([replicate])>} : !r
pir.shadow_output(%2) {output_name = "y"}
pir.shadow_output(%0) {output_name = "whole"}

// CHECK-LABEL: name = "shared"
// CHECK: pd_op.{{.*}}(%0, %1){{.*}} : !f32_4x4_R

// -----

// One reduction is made on purpose.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
%x = pd_op.data() {name = "anchored"} : !p
%z = pd_op.data() {name = "z"} : !p
%0 = dist.reshard(%x) {anchored = true} : !r
%1 = dist.reshard(%z) : !r
%2 = pd_op.add(%0, %1) {op_dist_attr = #dist.op<#mesh, ([replicate], [replicate]) -> ([replicate])>} : !r
pir.shadow_output(%2) {output_name = "y"}

// CHECK-LABEL: name = "anchored"
// CHECK: pd_op.{{.*}}(%0, %1){{.*}} : !f32_4x4_R

// -----

// One reduction belongs to another phase.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
%x = pd_op.data() {name = "other_role"} : !p
%z = pd_op.data() {name = "z"} : !p
%0 = dist.reshard(%x) {op_role = "backward"} : !r
%1 = dist.reshard(%z) : !r
%2 = pd_op.add(%0, %1) {op_dist_attr = #dist.op<#mesh, ([replicate], [replicate]) -> ([replicate])>} : !r
pir.shadow_output(%2) {output_name = "y"}

// CHECK-LABEL: name = "other_role"
// CHECK: pd_op.{{.*}}(%0, %1){{.*}} : !f32_4x4_R

// -----

// One partial changes in between.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
%x = pd_op.data() {name = "written"} : !p
%z = pd_op.data() {name = "z"} : !p
%0 = dist.reshard(%x) : !r
%1 = dist.reshard(%z) : !r
%w = pd_op.add_(%x, %z) : !p
%2 = pd_op.add(%0, %1) {op_dist_attr = #dist.op<#mesh, ([replicate], [replicate]) -> ([replicate])>} : !r
pir.shadow_output(%2) {output_name = "y"}

// CHECK-LABEL: name = "written"
// CHECK: pd_op.{{.*}}(%0, %1){{.*}} : !f32_4x4_R

// -----

// A list of one tensor is one result too.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
!axis = !dist.tensor<1xi64, #mesh, [replicate]>
%x = pd_op.data() {name = "listed"} : !p
%axis = pd_op.full() {value = 0} : !axis
%0 = dist.reshard(%x) : !r
%1 = pd_op.split_with_num(%0, %axis) {num = 1, op_dist_attr = #dist.op<#mesh, ([replicate], [replicate]) -> ([replicate])>} : !pir.list<[!r]>
%2 = pir.split(%1) : !r
pir.shadow_output(%2) {output_name = "y"}

// CHECK-LABEL: name = "listed"
// CHECK: %[[WHOLE:.*]] = dist.reshard(%listed)
// CHECK-NEXT: pd_op.split_with_num(%[[WHOLE]],
