// RUN: PATTERN=LowerReduceScatter --check-each | filecheck %s

// The step becomes dense ops between two casts.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "fires"} : !p
  %0 = dist.reduce_scatter(%x) : !s
  pir.shadow_output(%0) {output_name = "y"}
})

// CHECK-LABEL: name = "fires"
// CHECK-NEXT: dist.dtensor_to_local(%fires)
// CHECK-NEXT: pd_op.reduce_scatter{{.*}} : tensor<2x4xf32>
// CHECK-NEXT: dist.dtensor_from_local
// CHECK-NEXT: pir.shadow_output

// -----

// Paddle's reduce_scatter only sums.
#mesh = #dist.mesh<[a = 2]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
!max = !dist.tensor<4x4xf32, #mesh, [partial(max)]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "largest"} : !max
  %0 = dist.reduce_scatter(%x) : !s
  pir.shadow_output(%0) {output_name = "y"}
})

// CHECK-LABEL: name = "largest"
// CHECK-NOT: pd_op.reduce_scatter
// CHECK: pd_op.all_to_all
// CHECK: pd_op.max

// -----

// An average is a sum and a division.
#mesh = #dist.mesh<[a = 2]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
!avg = !dist.tensor<4x4xf32, #mesh, [partial(avg)]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "average"} : !avg
  %0 = dist.reduce_scatter(%x) : !s
  pir.shadow_output(%0) {output_name = "y"}
})

// CHECK-LABEL: name = "average"
// CHECK: pd_op.reduce_scatter
// CHECK-NEXT: value = 2
// CHECK-NEXT: pd_op.divide

// -----

// Before pruning, no rank has a program of its own.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "unpruned"} : !p
%0 = dist.reduce_scatter(%x) : !s
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "unpruned"
// CHECK-NEXT: dist.reduce_scatter(%unpruned)
