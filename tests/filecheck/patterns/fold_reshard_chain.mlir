// RUN: PATTERN=FoldReshardChain --check-each | filecheck %s

// An all-reduce and a slice are one reduce-scatter.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "chain"} : !p
%0 = dist.reshard(%x) : !r
%1 = dist.reshard(%0) : !s
pir.shadow_output(%1) {output_name = "y"}

// CHECK-LABEL: name = "chain"
// CHECK-NEXT: %0 = dist.reshard(%chain) : !f32_4x4_S0
// CHECK-NEXT: pir.shadow_output(%0)

// -----

// The middle value is needed anyway.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "shared"} : !p
%0 = dist.reshard(%x) : !r
%1 = dist.reshard(%0) : !s
pir.shadow_output(%1) {output_name = "y"}
pir.shadow_output(%0) {output_name = "whole"}

// CHECK-LABEL: name = "shared"
// CHECK-NEXT: %0 = dist.reshard(%shared)
// CHECK-NEXT: dist.reshard(%0)

// -----

// The first reshard is made on purpose.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "anchored"} : !p
%0 = dist.reshard(%x) {anchored = true} : !r
%1 = dist.reshard(%0) : !s
pir.shadow_output(%1) {output_name = "y"}

// CHECK-LABEL: name = "anchored"
// CHECK-NEXT: %0 = dist.reshard(%anchored)
// CHECK-NEXT: dist.reshard(%0)

// -----

// The first reshard stops a gradient.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "detached"} : !p
%0 = dist.reshard(%x) {stop_gradient = true} : !r
%1 = dist.reshard(%0) : !s
pir.shadow_output(%1) {output_name = "y"}

// CHECK-LABEL: name = "detached"
// CHECK-NEXT: %0 = dist.reshard(%detached)
// CHECK-NEXT: dist.reshard(%0)

// -----

// The source changes in between.
#mesh = #dist.mesh<[a = 2]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
!t = !dist.tensor<4x4xf32, #mesh, [shard(1)]>
%x = pd_op.data() {name = "written"} : !s
%0 = dist.reshard(%x) : !r
%w = pd_op.relu_(%x) : !s
%1 = dist.reshard(%0) : !t
pir.shadow_output(%1) {output_name = "y"}

// CHECK-LABEL: name = "written"
// CHECK-NEXT: %0 = dist.reshard(%written)
// CHECK: dist.reshard(%0)

// -----

// A stage in between passes the value on.
#mesh = #dist.mesh<[a = 2]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "relayed"} : !s
%0 = dist.reshard(%x) : !dist.tensor<4x4xf32, #dist.mesh<[a = 2], ranks = [2, 3]>, [shard(0)]>
%1 = dist.reshard(%0) : !dist.tensor<4x4xf32, #dist.mesh<[a = 2], ranks = [4, 5]>, [shard(0)]>
pir.shadow_output(%1) {output_name = "y"}

// CHECK-LABEL: name = "relayed"
// CHECK-NEXT: %0 = dist.reshard(%relayed)
// CHECK-NEXT: dist.reshard(%0)



// -----

// The two reshards move fewer bytes than the one would.
#mesh = #dist.mesh<[a = 2, b = 2]>
%x = pd_op.data() {name = "cheaper"} : !dist.tensor<4x4xf32, #mesh, [replicate, shard(0)]>
%0 = dist.reshard(%x) : !dist.tensor<4x4xf32, #mesh, [replicate, partial(sum)]>
%1 = dist.reshard(%0) : !dist.tensor<4x4xf32, #mesh, [shard(0), partial(sum)]>
pir.shadow_output(%1) {output_name = "y"}

// CHECK-LABEL: name = "cheaper"
// CHECK-NEXT: %0 = dist.reshard(%cheaper)
// CHECK-NEXT: dist.reshard(%0)

// -----

// A recomputed value must be reduced in the same order as the first one.
#mesh = #dist.mesh<[a = 2]>
%x = pd_op.data() {name = "repeated"} : !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
%0 = dist.reshard(%x) : !dist.tensor<4x4xf32, #mesh, [replicate]>
%1 = dist.reshard(%0) {repeatable = true} : !dist.tensor<4x4xf32, #mesh, [shard(0)]>
pir.shadow_output(%1) {output_name = "y"}

// CHECK-LABEL: name = "repeated"
// CHECK-NEXT: %0 = dist.reshard(%repeated)
// CHECK-NEXT: dist.reshard(%0)
