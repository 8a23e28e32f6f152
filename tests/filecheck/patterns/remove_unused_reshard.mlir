// RUN: PATTERN=RemoveUnusedReshard --check-each | filecheck %s

// Nothing reads the result.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
%x = pd_op.data() {name = "unused"} : !p
%0 = dist.reshard(%x) : !r
pir.shadow_output(%x) {output_name = "y"}

// CHECK-LABEL: name = "unused"
// CHECK-NEXT: pir.shadow_output(%unused)

// -----

// An output reads it.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
%x = pd_op.data() {name = "used"} : !p
%0 = dist.reshard(%x) : !r
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "used"
// CHECK-NEXT: dist.reshard(%used)
