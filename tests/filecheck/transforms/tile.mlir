// RUN: OPT --backward --tile | filecheck %s
// RUN: pir-opt %s --backward --tile=count=2 --check-each | pir-opt --print-op-generic | pir-opt | filecheck %s --check-prefix TWO
// RUN: pir-opt %s --backward -o %t.step
// RUN: pir-opt %t.step --tile -o %t.tiled
// RUN: pir-check --strict %t.step %t.tiled
// RUN: sed 's/dims = \[1\]/dims = [2]/' %t.tiled > %t.wrong
// RUN: not pir-check --strict %t.step %t.wrong 2>&1 | filecheck %s --check-prefix WRONG
// RUN: not pir-opt %t.step --offload=kinds=activations+weights --tile 2>&1 | filecheck %s --check-prefix LATE

%x = pd_op.data() {name = "x"} : tensor<1x64x8xf32>
%up = pir.parameter() {parameter_name = "up"} : tensor<8x32xf32>
%down = pir.parameter() {parameter_name = "down"} : tensor<32x8xf32>
%a = pd_op.matmul(%x, %up) : tensor<1x64x32xf32>
%b = pd_op.tanh(%a) : tensor<1x64x32xf32>
%c = pd_op.matmul(%b, %down) : tensor<1x64x8xf32>
%all = pd_op.full_int_array() {value = []} : tensor<0xi64>
%loss = pd_op.mean(%c, %all) : tensor<f32>
pir.shadow_output(%loss) {output_name = "loss"}

// CHECK:      pir.tiled(%x) {count = 4, dims = [1], op_role = "forward"} : tensor<1x64x8xf32> ({
// CHECK-NEXT:   pd_op.matmul(%x, %up)
// CHECK-NEXT:   pd_op.tanh(
// CHECK-NEXT:   %[[Y:.*]] = pd_op.matmul(%{{.*}}, %down)
// CHECK-NEXT:   pir.yield(%[[Y]])
// The inside is made again in each tile, and the tiles' gradients of the weights are added up.
// CHECK:      pir.tiled(%x, %{{.*}}) {count = 4, dims = [1, 1], op_role = "backward"} : tensor<32x8xf32>, tensor<8x32xf32> ({
// CHECK-NEXT:   pd_op.matmul(%x, %up)
// CHECK-NEXT:   pd_op.tanh(
// CHECK-NEXT:   pd_op.matmul_grad(
// CHECK-NEXT:   pd_op.tanh_grad(
// CHECK-NEXT:   pd_op.matmul_grad(%x, %up
// CHECK-NEXT:   pir.yield(

// TWO: pir.tiled(%x) {count = 2
// WRONG: error: pd_op.matmul would give other numbers on these tiles
// LATE: error: --tile cannot move ops past a transfer
