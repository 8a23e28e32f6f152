// RUN: PATTERN=LowerAllGather --check-each | filecheck %s

// The step becomes dense ops between two casts.
#mesh = #dist.mesh<[a = 2]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "fires"} : !s
  %0 = dist.all_gather(%x) : !r
  pir.shadow_output(%0) {output_name = "y"}
})

// CHECK-LABEL: name = "fires"
// CHECK-NEXT: dist.dtensor_to_local(%fires)
// CHECK-NEXT: pd_op.all_gather{{.*}}nranks = 2} : tensor<4x4xf32>
// CHECK-NEXT: dist.dtensor_from_local
// CHECK-NEXT: pir.shadow_output

// -----

// Paddle joins on dimension 0, so another dimension is transposed back.
#mesh = #dist.mesh<[a = 2]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
!t = !dist.tensor<4x4xf32, #mesh, [shard(1)]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "columns"} : !t
  %0 = dist.all_gather(%x) : !r
  pir.shadow_output(%0) {output_name = "y"}
})

// CHECK-LABEL: name = "columns"
// CHECK: pd_op.all_gather{{.*}} : tensor<8x2xf32>
// CHECK: pd_op.transpose{{.*}}perm = [1, 0, 2]

// -----

// Before pruning, no rank has a program of its own.
#mesh = #dist.mesh<[a = 2]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "unpruned"} : !s
%0 = dist.all_gather(%x) : !r
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "unpruned"
// CHECK-NEXT: dist.all_gather(%unpruned)
