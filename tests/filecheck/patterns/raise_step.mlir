// RUN: PATTERN=RaiseStep --check-each | filecheck %s

// A step is a reshard again.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
%x = pd_op.data() {name = "unpruned"} : !p
%0 = dist.all_reduce(%x) : !r
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "unpruned"
// CHECK-NEXT: dist.reshard(%unpruned) : !f32_4x4_R

// -----

// Only the last step of a chain keeps the anchor.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "anchored"} : !p
%0 = dist.reduce_scatter(%x) {anchored = true} : !s
%1 = dist.all_gather(%0) {anchored = true} : !r
pir.shadow_output(%1) {output_name = "y"}

// CHECK-LABEL: name = "anchored"
// CHECK-NEXT: dist.reshard(%anchored) : 
// CHECK-NEXT: dist.reshard(%0) {anchored = true}

// -----

// Other ranks may have another program by now.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "pruned"} : !p
  %0 = dist.all_reduce(%x) : !r
  pir.shadow_output(%0) {output_name = "y"}
})

// CHECK-LABEL: name = "pruned"
// CHECK-NEXT: dist.all_reduce(%pruned)
