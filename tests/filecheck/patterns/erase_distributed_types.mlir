// RUN: PATTERN=EraseDistributedTypes --check-each | filecheck %s

// Types become local, and the casts go.
#mesh = #dist.mesh<[a = 2]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {layout = #dist.layout<4x4xf32, #mesh, [shard(0)]>, name = "tiles"} : !s
  %0 = dist.dtensor_to_local(%x) : tensor<2x4xf32>
  %1 = pd_op.tanh(%0) : tensor<2x4xf32>
  %2 = dist.dtensor_from_local(%1) : !s
  pir.shadow_output(%2) {layout = #dist.layout<4x4xf32, #mesh, [shard(0)]>, output_name = "y"}
})

// CHECK-LABEL: name = "tiles"
// CHECK-SAME:  : tensor<2x4xf32>
// CHECK-NEXT: %0 = pd_op.tanh(%tiles) : tensor<2x4xf32>
// CHECK-NEXT: pir.shadow_output(%0)

// -----

// Before pruning, no rank has a program of its own.
#mesh = #dist.mesh<[a = 2]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "unpruned"} : !s
pir.shadow_output(%x) {output_name = "y"}

// CHECK-LABEL: name = "unpruned"
// CHECK-SAME:  : !f32_4x4_S0

// -----

// A step that is left would silently become a copy.
#mesh = #dist.mesh<[a = 2]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "x"} : !dist.tensor<4xf32, #mesh, [partial(sum)]>
  // expected-error @below {{dist.all_reduce is left in a pruned program}}
  %0 = dist.all_reduce(%x) : !dist.tensor<4xf32, #mesh, [replicate]>
})
