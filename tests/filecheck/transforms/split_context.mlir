// RUN: OPT --split-context --dist-to-dense | filecheck %s
// RUN: not pir-opt %s --split-context=axis=sp 2>&1 | filecheck %s --check-prefix AXIS

#mesh = #dist.mesh<[cp = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<1x16x2x8xf32, #mesh, [replicate]>
%none = pir.null() : none
%q = pd_op.tanh(%x) : tensor<1x16x2x8xf32>
%out, %a, %b, %c = pd_op.flash_attn(%q, %q, %q, %none, %none) {causal = true} : tensor<1x16x2x8xf32>, none, none, none
pir.shadow_output(%out) {output_name = "y"}

// The op before attention works on the rank's own positions. Its early queries need only the first half of the keys.
// The keys and values of each head are gathered by themselves.
// CHECK: pd_op.tanh({{.*}} : tensor<1x8x2x8xf32>
// CHECK-COUNT-4: pd_op.all_gather
// CHECK: pd_op.flash_attn({{.*}}causal = true{{.*}} : tensor<1x4x1x8xf32>
// CHECK: pd_op.flash_attn({{.*}}window_size_left = 0{{.*}} : tensor<1x4x1x8xf32>
// AXIS: error: the program is not on one kind of mesh with an axis 'sp'
