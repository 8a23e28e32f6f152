// RUN: PATTERN=LowerAllToAll --check-each | filecheck %s

// The step becomes dense ops between two casts.
#mesh = #dist.mesh<[a = 2]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
!t = !dist.tensor<4x4xf32, #mesh, [shard(1)]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "fires"} : !s
  %0 = dist.all_to_all(%x) : !t
  pir.shadow_output(%0) {output_name = "y"}
})

// CHECK-LABEL: name = "fires"
// CHECK-NEXT: dist.dtensor_to_local(%fires)
// CHECK: pd_op.transpose
// CHECK: pd_op.all_to_all{{.*}} : tensor<4x2xf32>
// CHECK-NEXT: dist.dtensor_from_local
// CHECK-NEXT: pir.shadow_output

// -----

// Before pruning, no rank has a program of its own.
#mesh = #dist.mesh<[a = 2]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
!t = !dist.tensor<4x4xf32, #mesh, [shard(1)]>
%x = pd_op.data() {name = "unpruned"} : !s
%0 = dist.all_to_all(%x) : !t
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "unpruned"
// CHECK-NEXT: dist.all_to_all(%unpruned)
