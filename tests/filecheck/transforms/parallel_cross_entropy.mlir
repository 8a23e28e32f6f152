// RUN: OPT --dist-to-dense | filecheck %s
// RUN: pir-opt %s --split-input-file --verify-diagnostics --dist-to-dense --rank 1 | filecheck %s --check-prefix=ONE

#m = #dist.mesh<[mp = 2]>
!logits = !dist.tensor<4x8xf32, #m, [shard(1)]>
%x = pd_op.data() {name = "split"} : !logits
%k = pd_op.data() {name = "k"} : tensor<4x1xi64>
%g = pd_op.data() {name = "g"} : tensor<4x1xf32>
%p, %l = pd_op.c_softmax_with_cross_entropy(%x, %k) {nranks = 2, rank = 0, ring_id = 0} : !logits, tensor<4x1xf32>
%d = "pd_op.c_softmax_with_cross_entropy_grad"(%p, %k, %g) {nranks = 2} : (!logits, tensor<4x1xi64>, tensor<4x1xf32>) -> !logits
pir.shadow_output(%l) {output_name = "loss"}
pir.shadow_output(%d) {output_name = "gradient"}

// CHECK-LABEL: name = "split"
// CHECK:       pd_op.c_softmax_with_cross_entropy(%split, %k) {group = {{.*}}, nranks = 2, rank = #dist.offset
// CHECK-NOT:   all_reduce
// CHECK:       output_name = "gradient"

// ONE: rings = {{\[\[}}12, 0, 1]]
// ONE: pd_op.c_softmax_with_cross_entropy(%split, %k) {nranks = 2, rank = 1, ring_id = 12}

// -----

#m = #dist.mesh<[mp = 2]>
%x = pd_op.data() {name = "whole"} : !dist.tensor<4x8xf32, #m, [replicate]>
%k = pd_op.data() {name = "k"} : tensor<4x1xi64>
%p, %l = pd_op.c_softmax_with_cross_entropy(%x, %k) {nranks = 2} : tensor<4x8xf32>, tensor<4x1xf32>
pir.shadow_output(%l) {output_name = "loss"}

// CHECK-LABEL: name = "whole"
// CHECK:       pd_op.cross_entropy_with_softmax

// -----

// Paddle's kernel would miscount classes that are split unevenly.
#m = #dist.mesh<[mp = 2]>
!logits = !dist.tensor<4x7xf32, #m, [shard(1)]>
%x = pd_op.data() {name = "uneven"} : !logits
%k = pd_op.data() {name = "k"} : tensor<4x1xi64>
%p, %l = pd_op.c_softmax_with_cross_entropy(%x, %k) {nranks = 2} : !logits, tensor<4x1xf32>
pir.shadow_output(%l) {output_name = "loss"}

// CHECK-LABEL: name = "uneven"
// CHECK-NOT:   pd_op.c_softmax_with_cross_entropy(
// CHECK:       pd_op.all_reduce

// -----

#m = #dist.mesh<[mp = 2]>
!t = !dist.tensor<4x8xf32, #m, [shard(1)]>
%x = pd_op.data() {name = "x"} : !t
// expected-error @below {{pd_op.c_concat is unknown, and its 'ring_id' would be right for one rank at most}}
%y = "pd_op.c_concat"(%x) {ring_id = 0, op_dist_attr = #dist.op<#m, ([shard(1)]) -> ([shard(1)])>} : (!t) -> !t
