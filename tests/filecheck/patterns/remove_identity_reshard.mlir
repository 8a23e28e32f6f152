// RUN: PATTERN=RemoveIdentityReshard --check-each | filecheck %s

// It changes nothing.
#mesh = #dist.mesh<[a = 2]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "same"} : !s
%0 = dist.reshard(%x) : !s
%1 = pd_op.add(%0, %x) : !s
pir.shadow_output(%1) {output_name = "y"}

// CHECK-LABEL: name = "same"
// CHECK-NEXT: pd_op.add(%same, %same)

// -----

// Without the copy, the write would reach the other output.
#mesh = #dist.mesh<[a = 2]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "written"} : !s
%0 = dist.reshard(%x) : !s
%1 = pd_op.relu_(%0) : !s
pir.shadow_output(%0) {output_name = "changed"}
pir.shadow_output(%x) {output_name = "unchanged"}

// CHECK-LABEL: name = "written"
// CHECK-NEXT: %0 = dist.reshard(%written)
// CHECK-NEXT: pd_op.relu_(%0)

// -----

// The placements differ.
#mesh = #dist.mesh<[a = 2]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "moves"} : !s
%0 = dist.reshard(%x) : !r
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "moves"
// CHECK-NEXT: dist.reshard(%moves)
