// RUN: PATTERN=LowerToPartial --check-each | filecheck %s

// The step becomes dense ops between two casts.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "fires"} : !r
  %0 = dist.to_partial(%x) : !p
  pir.shadow_output(%0) {output_name = "y"}
})

// CHECK-LABEL: name = "fires"
// CHECK-NEXT: dist.dtensor_to_local(%fires)
// CHECK: pd_op.where
// CHECK-NEXT: dist.dtensor_from_local
// CHECK-NEXT: pir.shadow_output

// -----

// A shard is an addend once it is padded with zeros.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "padded"} : !s
  %0 = dist.to_partial(%x) : !p
  pir.shadow_output(%0) {output_name = "y"}
})

// CHECK-LABEL: name = "padded"
// CHECK: pd_op.pad{{.*}} : tensor<4x4xf32>

// -----

// Before pruning, no rank has a program of its own.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
%x = pd_op.data() {name = "unpruned"} : !r
%0 = dist.to_partial(%x) : !p
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "unpruned"
// CHECK-NEXT: dist.to_partial(%unpruned)
