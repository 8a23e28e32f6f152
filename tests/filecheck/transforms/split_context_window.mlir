// RUN: OPT --split-context --dist-to-dense | filecheck %s

#mesh = #dist.mesh<[cp = 4]>
%x = pd_op.data() {name = "x"} : !dist.tensor<1x32x2x8xf32, #mesh, [replicate]>
%none = pir.null() : none
%q = pd_op.tanh(%x) : tensor<1x32x2x8xf32>
%out, %a, %b, %c = pd_op.flash_attn(%q, %q, %q, %none, %none) {causal = true, window_size_left = 3} : tensor<1x32x2x8xf32>, none, none, none
pir.shadow_output(%out) {output_name = "y"}

// Only three positions come from each neighbour.
// CHECK-NOT: pd_op.all_gather
// CHECK-COUNT-4: pir.exchange({{.*}} : tensor<1x1x3x2x8xf32>
// CHECK: pd_op.flash_attn({{.*}}in_blocks = true{{.*}}query_offset = 3{{.*}} : tensor<1x4x2x8xf32>
