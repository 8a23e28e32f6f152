// RUN: PATTERN=LowerAllReduce --check-each | filecheck %s

// The step becomes dense ops between two casts.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "fires"} : !p
  %0 = dist.all_reduce(%x) : !r
  pir.shadow_output(%0) {output_name = "y"}
})

// CHECK-LABEL: name = "fires"
// CHECK-NEXT: dist.dtensor_to_local(%fires)
// CHECK-NEXT: pd_op.all_reduce{{.*}}reduce_type = 0}
// CHECK-NEXT: dist.dtensor_from_local
// CHECK-NEXT: pir.shadow_output

// -----

// The reduce type is the placement's.
#mesh = #dist.mesh<[a = 2]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
!max = !dist.tensor<4x4xf32, #mesh, [partial(max)]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "largest"} : !max
  %0 = dist.all_reduce(%x) : !r
  pir.shadow_output(%0) {output_name = "y"}
})

// CHECK-LABEL: name = "largest"
// CHECK: pd_op.all_reduce{{.*}}reduce_type = 1}

// -----

// Before pruning, no rank has a program of its own.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
%x = pd_op.data() {name = "unpruned"} : !p
%0 = dist.all_reduce(%x) : !r
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "unpruned"
// CHECK-NEXT: dist.all_reduce(%unpruned)
