// RUN: OPT --canonicalize | filecheck %s

// Two transposes fold into one that changes nothing.
%x = pd_op.data() {name = "cancels"} : tensor<4x4xf32>
%0 = pd_op.transpose(%x) {perm = [1, 0]} : tensor<4x4xf32>
%1 = pd_op.transpose(%0) {perm = [1, 0]} : tensor<4x4xf32>
%2 = pd_op.cast(%1) {dtype = "float32"} : tensor<4x4xf32>
%3 = pd_op.tanh(%2) : tensor<4x4xf32>
pir.shadow_output(%3) {output_name = "y"}

// CHECK-LABEL: name = "cancels"
// CHECK-NEXT: pd_op.tanh(%cancels)
// CHECK-NEXT: pir.shadow_output

// -----

// A gather and the slice that undoes it go.
#mesh = #dist.mesh<[a = 2]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "round_trip"} : !s
%0 = dist.reshard(%x) : !r
%1 = dist.reshard(%0) : !s
pir.shadow_output(%1) {output_name = "y"}

// CHECK-LABEL: name = "round_trip"
// CHECK-NEXT: pir.shadow_output(%round_trip)

// -----

// A write lies between them.
%x = pd_op.data() {name = "between"} : tensor<4x4xf32>
%v = pd_op.assign(%x) : tensor<4x4xf32>
%0 = pd_op.tanh(%v) : tensor<4x4xf32>
%w = pd_op.add_(%v, %x) : tensor<4x4xf32>
%1 = pd_op.tanh(%v) : tensor<4x4xf32>
%2 = pd_op.subtract(%0, %1) : tensor<4x4xf32>
pir.shadow_output(%2) {output_name = "y"}

// CHECK-LABEL: name = "between"
// CHECK: pd_op.tanh
// CHECK: pd_op.tanh
