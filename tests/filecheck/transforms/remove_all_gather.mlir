// RUN: OPT --dist-to-dense | filecheck %s

// An axis of one rank gathers nothing.
#mesh = #dist.mesh<[a = 1]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "one_rank"} : !s
%0 = dist.reshard(%x) : !r
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "one_rank"
// CHECK-NEXT: pir.shadow_output(%one_rank)

// -----

// With two ranks the gather stays.
#mesh = #dist.mesh<[a = 2]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "two_ranks"} : !s
%0 = dist.reshard(%x) : !r
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "two_ranks"
// CHECK-NEXT: pd_op.all_gather(%two_ranks)

// -----

// An operand that is read only for its shape is never gathered.
#mesh = #dist.mesh<[a = 2]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "shape_only"} : !s
%c = pd_op.full() {value = 1.0} : tensor<1xf32>
%0 = pd_op.full_like(%x, %c) : !r
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "shape_only"
// CHECK-NOT: pd_op.all_gather(%shape_only)
// CHECK: pir.shadow_output

// -----

// A gather that is only sliced again goes.
#mesh = #dist.mesh<[a = 2]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "sliced_again"} : !s
%0 = dist.reshard(%x) : !r
%1 = dist.reshard(%0) : !s
pir.shadow_output(%1) {output_name = "y"}

// CHECK-LABEL: name = "sliced_again"
// CHECK-NEXT: pir.shadow_output(%sliced_again)
