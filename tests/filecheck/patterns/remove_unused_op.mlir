// RUN: PATTERN=RemoveUnusedOp --check-each | filecheck %s

// A whole chain goes, with a random op and a reshard.
#mesh = #dist.mesh<[a = 2]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "unused"} : !s
%0 = pd_op.tanh(%x) : !s
%1 = dist.all_gather(%0) : !r
%2 = pd_op.seed() : tensor<1xi32>
pir.shadow_output(%x) {output_name = "y"}

// CHECK-LABEL: name = "unused"
// CHECK-NEXT: pir.shadow_output

// -----

// A write reaches later readers through the old name.
%x = pd_op.data() {name = "written"} : tensor<4x4xf32>
%0 = pd_op.relu_(%x) : tensor<4x4xf32>
pir.shadow_output(%x) {output_name = "y"}

// CHECK-LABEL: name = "written"
// CHECK-NEXT: pd_op.relu_(%written)

// -----

// Other ranks wait for a collective, and for a step once the program is pruned.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "awaited"} : !p
  %0 = dist.all_reduce(%x) : !r
  %c = pd_op.full() {value = 1.0} : tensor<4x4xf32>
  %1 = pd_op.all_reduce(%c) {group = #dist.group<#dist.mesh<[a = 2]>, [a]>} : tensor<4x4xf32>
  pir.shadow_output(%x) {output_name = "y"}
})

// CHECK-LABEL: name = "awaited"
// CHECK-NEXT: dist.all_reduce(%awaited)
// CHECK: pd_op.all_reduce

// -----

// A split softmax will communicate.
#mesh = #dist.mesh<[a = 2]>
!t = !dist.tensor<4x4xf32, #mesh, [shard(1)]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "hidden"} : !t
  %0 = pd_op.softmax(%x) : !t
  pir.shadow_output(%x) {output_name = "y"}
})

// CHECK-LABEL: name = "hidden"
// CHECK-NEXT: pd_op.softmax(%hidden)

// -----

// Nothing tells what an unknown op does. An input stays too.
%x = pd_op.data() {name = "unknown"} : tensor<4x4xf32>
%z = pd_op.data() {name = "z"} : tensor<4x4xf32>
%0 = "mine.log"(%x) : (tensor<4x4xf32>) -> tensor<4x4xf32>
%1 = arith.constant 1 : index

// CHECK-LABEL: name = "unknown"
// CHECK-NEXT: pd_op.data
// CHECK-NEXT: "mine.log"
// CHECK-NOT: arith.constant
