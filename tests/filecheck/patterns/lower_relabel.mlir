// RUN: PATTERN=LowerRelabel --check-each | filecheck %s

// The step becomes dense ops between two casts.
#mesh = #dist.mesh<[a = 2]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "fires"} : !s
  %0 = dist.relabel(%x) : !s
  pir.shadow_output(%0) {output_name = "y"}
})

// CHECK-LABEL: name = "fires"
// CHECK-NEXT: dist.dtensor_to_local(%fires)
// CHECK-NEXT: pd_op.cast
// CHECK-NEXT: dist.dtensor_from_local
// CHECK-NEXT: pir.shadow_output

// -----

// Before pruning, no rank has a program of its own.
#mesh = #dist.mesh<[a = 2]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "unpruned"} : !s
%0 = dist.relabel(%x) : !s
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "unpruned"
// CHECK-NEXT: dist.relabel(%unpruned)
