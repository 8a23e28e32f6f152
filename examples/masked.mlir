// A layer of which a mask keeps only some positions. Try: pir-opt --unpad examples/masked.mlir
%x = pd_op.data() {name = "x"} : tensor<4x6x8xf32>
%mask = pd_op.data() {name = "mask"} : tensor<4x6x1xi1>
%w = pir.parameter() {parameter_name = "w"} : tensor<8x3xf32>
%y = pd_op.matmul(%x, %w) : tensor<4x6x3xf32>
%zero = pd_op.full() {value = 0.0} : tensor<f32>
%kept = pd_op.where(%mask, %y, %zero) : tensor<4x6x3xf32>
pir.shadow_output(%kept) {output_name = "kept"}
