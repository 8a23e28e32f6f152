// RUN: pir-opt %s --split-input-file --dist-to-dense | filecheck %s
// RUN: pir-opt %s --split-input-file --legalize-for-paddle | filecheck %s --check-prefix PADDLE

// A split symbol is a multiple of the ranks, and the two feeds share it, since an op needs them to.
#m = #dist.mesh<[dp = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<?x16xf32, #m, [shard(0)]>
%y = pd_op.data() {name = "y"} : !dist.tensor<?x16xf32, #m, [shard(0)]>
%sum = pd_op.add(%x, %y) : tensor<?x16xf32>
pir.shadow_output(%sum) {output_name = "sum"}

// CHECK: #dist.layout<?x16xf32, #mesh, [shard(0)], shape = ["2 * n0", 16]>
// CHECK: name = "x", result_sizes = [#dist.size<"n0">]} : tensor<?x16xf32>
// CHECK-NEXT: name = "y", result_sizes = [#dist.size<"n0">]} : tensor<?x16xf32>
// CHECK-NEXT: pd_op.add(%x, %y) : tensor<?x16xf32>
// CHECK-NEXT: pir.shadow_output

// -----
// The shapes around a collective are formulas. Paddle gets the ops that read them from a tensor.
#m = #dist.mesh<[mp = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<?x?x16xf32, #m, [shard(2)]>
%r = dist.reshard(%x) : !dist.tensor<?x?x16xf32, #m, [replicate]>
pir.shadow_output(%r) {output_name = "whole"}

// CHECK: pd_op.all_gather(%x)
// CHECK-NEXT: value = [2, #dist.size<"n0">, #dist.size<"n1">, 8]
// PADDLE: pd_op.all_gather
// PADDLE: pd_op.shape64
// PADDLE-NOT: #dist.size
