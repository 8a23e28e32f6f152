// RUN: PATTERN=LocalizeOp --check-each | filecheck %s

// A shape becomes the tile's.
#mesh = #dist.mesh<[a = 2]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "split"} : !s
  %0 = pd_op.full_int_array() {value = [16]} : tensor<1xi64>
  %1 = pd_op.reshape(%x, %0) : !dist.tensor<16xf32, #mesh, [shard(0)]>
  pir.shadow_output(%1) {output_name = "y"}
})

// CHECK-LABEL: name = "split"
// CHECK: {value = [8]}
// CHECK-NEXT: pd_op.reshape{{.*}} : tensor<8xf32>

// -----

// A softmax over a split axis reduces by itself.
#mesh = #dist.mesh<[a = 2]>
!t = !dist.tensor<4x4xf32, #mesh, [shard(1)]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "reduces"} : !t
  %0 = pd_op.softmax(%x) : !t
  pir.shadow_output(%0) {output_name = "y"}
})

// CHECK-LABEL: name = "reduces"
// CHECK: pd_op.all_reduce{{.*}}reduce_type = 1
// CHECK: pd_op.all_reduce{{.*}}reduce_type = 0

// -----

// A random op learns where its tile lies.
#mesh = #dist.mesh<[a = 2]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "random"} : !r
  %0 = pd_op.full_int_array() {value = [4, 4]} : tensor<2xi64>
  %1 = pd_op.gaussian(%0) : !s
  pir.shadow_output(%1) {output_name = "y"}
})

// CHECK-LABEL: name = "random"
// CHECK: pd_op.gaussian{{.*}}rng_offset = [#dist.offset<#mesh, [a], size = 4>, 0], rng_shape = [4, 4]

// -----

// Nothing is split, so the op is right as it stands.
#mesh = #dist.mesh<[a = 2]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "whole"} : !r
  %0 = pd_op.full_int_array() {value = [16]} : tensor<1xi64>
  %1 = pd_op.reshape(%x, %0) : !dist.tensor<16xf32, #mesh, [replicate]>
  pir.shadow_output(%1) {output_name = "y"}
})

// CHECK-LABEL: name = "whole"
// CHECK-NEXT: {value = [16]}
// CHECK-NEXT: pd_op.reshape(%whole,
