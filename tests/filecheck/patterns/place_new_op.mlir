// RUN: PATTERN=PlaceNewOp --check-each | filecheck %s

// An op without placements follows its operand.
#mesh = #dist.mesh<[a = 2]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "follows"} : !s
  %0 = pd_op.tanh(%x) : tensor<4x4xf32>
  pir.shadow_output(%0) {output_name = "y"}
})

// CHECK-LABEL: name = "follows"
// CHECK-NEXT: pd_op.tanh(%follows) : !f32_4x4_S0

// -----

// A partial is reduced before an op that it cannot pass.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "nonlinear"} : !p
  %0 = pd_op.tanh(%x) : !r
  pir.shadow_output(%0) {output_name = "y"}
})

// CHECK-LABEL: name = "nonlinear"
// CHECK-NEXT: %0 = dist.reshard(%nonlinear){{.*}} : !f32_4x4_R
// CHECK-NEXT: pd_op.tanh(%0) : !f32_4x4_R

// -----

// A plain tensor is a replica.
#mesh = #dist.mesh<[a = 2]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "constant"} : !s
  %0 = pd_op.full() {value = 2.0} : tensor<4x4xf32>
  %1 = pd_op.add(%x, %0) : !s
  pir.shadow_output(%1) {output_name = "y"}
})

// CHECK-LABEL: name = "constant"
// CHECK: dist.dtensor_from_local(%0) : !f32_4x4_R
// CHECK-NEXT: dist.reshard{{.*}} : !f32_4x4_S0
// CHECK-NEXT: pd_op.add

// -----

// Types that the rule allows are left alone.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "fitting"} : !p
  %0 = pd_op.add(%x, %x) : !p
  pir.shadow_output(%0) {output_name = "y"}
})

// CHECK-LABEL: name = "fitting"
// CHECK-NEXT: pd_op.add(%fitting, %fitting) : !f32_4x4_P
