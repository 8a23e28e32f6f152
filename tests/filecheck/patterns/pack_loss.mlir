// RUN: pir-opt %s --unpad=ranks=2 --check-each -o %t
// RUN: filecheck %s < %t
// RUN: pir-check --prove %s %t

%x = pd_op.data() {name = "x"} : tensor<4x6x8xf32>
%mask = pd_op.data() {name = "mask"} : tensor<4x6x1xi1>
%w = pir.parameter() {parameter_name = "w"} : tensor<8x8xf32>
%zero = pd_op.full() {value = 0.0} : tensor<f32>
%y = pd_op.matmul(%x, %w) : tensor<4x6x8xf32>
%label = pd_op.data() {name = "label"} : tensor<4x6x1xi64>
%softmax, %loss = pd_op.cross_entropy_with_softmax(%y, %label) {axis = -1, ignore_index = 0} : tensor<4x6x8xf32>, tensor<4x6x1xf32>
%0 = pd_op.exp(%loss) : tensor<4x6x1xf32>
%kept = pd_op.where(%mask, %0, %zero) : tensor<4x6x1xf32>
pir.shadow_output(%kept) {output_name = "kept"}

// The mask keeps positions that have no label, where the loss is zero.
// CHECK: pir.unequal_positions(%label) {number = 0.0
// CHECK: pd_op.cross_entropy_with_softmax{{.*}} tensor<2x12x1xf32>
// CHECK: [[LOSS:%[0-9]+]] = pir.unpack{{.*}}zeros = true
// CHECK: pir.pack([[LOSS]],
