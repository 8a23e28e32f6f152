// RUN: PATTERN=ExpandReshard --check-each | filecheck %s

// The planner picks the step.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "placed"} : !p
%0 = dist.reshard(%x) : !s
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "placed"
// CHECK-NEXT: dist.reduce_scatter(%placed)
// CHECK-NEXT: pir.shadow_output

// -----

// Without the operand's placements there is nothing to plan from.
#mesh = #dist.mesh<[a = 2]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "open"} : tensor<4x4xf32>
%0 = dist.reshard(%x) : !s
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "open"
// CHECK-NEXT: dist.reshard(%open)



// -----

// A step on the source mesh does not take the job of the receiving stage.
#mesh = #dist.mesh<[a = 2]>
%x = pd_op.data() {name = "sent"} : !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
%0 = dist.reshard(%x) {job = "forward"} : !dist.tensor<4x4xf32, #dist.mesh<[a = 1], ranks = [2]>, [replicate]>
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "sent"
// CHECK-NEXT: dist.reduce_scatter(%sent) :
// CHECK-NEXT: dist.exchange(%0) {job = "forward"}
