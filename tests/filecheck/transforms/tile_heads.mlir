// RUN: OPT --backward --tile | filecheck %s

%q = pir.parameter() {parameter_name = "q"} : tensor<1x4x16x8xf32>
%k = pd_op.data() {name = "k"} : tensor<1x4x16x8xf32>
%v = pd_op.data() {name = "v"} : tensor<1x4x16x8xf32>
%scores = pd_op.matmul(%q, %k) {transpose_y = true} : tensor<1x4x16x16xf32>
%p = pd_op.softmax(%scores) {axis = -1} : tensor<1x4x16x16xf32>
%out = pd_op.matmul(%p, %v) : tensor<1x4x16x8xf32>
%loss = pd_op.squared_l2_norm(%out) : tensor<1xf32>
pir.shadow_output(%loss) {output_name = "loss"}

// CHECK:      pir.tiled(%q, %k, %v) {count = 4, dims = [1, 1, 1], op_role = "forward"}
// CHECK-NEXT:   pd_op.matmul(%q, %k)
// CHECK-NEXT:   pd_op.softmax(
// CHECK-NEXT:   pd_op.matmul(
// CHECK:      pir.tiled({{.*}}op_role = "backward"}
// CHECK:        pd_op.softmax_grad(
// CHECK:        pir.yield(

// -----

// A softmax over the tokens ties them together, so the MLP is not cut along them.
%x = pd_op.data() {name = "x"} : tensor<1x64x8xf32>
%up = pir.parameter() {parameter_name = "up"} : tensor<8x32xf32>
%down = pir.parameter() {parameter_name = "down"} : tensor<32x8xf32>
%a = pd_op.matmul(%x, %up) : tensor<1x64x32xf32>
%b = pd_op.softmax(%a) {axis = 1} : tensor<1x64x32xf32>
%c = pd_op.matmul(%b, %down) : tensor<1x64x8xf32>
%loss = pd_op.squared_l2_norm(%c) : tensor<1xf32>
pir.shadow_output(%loss) {output_name = "loss"}

// CHECK:      %up = pir.parameter
// CHECK-NOT:  pir.tiled
// CHECK:      {{^  %[0-9]+}} = pd_op.softmax(
// CHECK:      {{^  %[0-9]+}} = pd_op.softmax_grad(
