// A two-layer MLP on four ranks: the batch is split over dp, and the hidden layer over mp.
// Only the inputs and the weights are placed. Propagation finds the rest.
#mesh = #dist.mesh<[dp = 2, mp = 2]>

%x = pd_op.data() {name = "x"} : !dist.tensor<8x16xf32, #mesh, [shard(0), replicate]>
%y = pd_op.data() {name = "y"} : !dist.tensor<8x4xf32, #mesh, [shard(0), replicate]>
%w0 = pir.parameter() {parameter_name = "w0"} : !dist.tensor<16x32xf32, #mesh, [replicate, shard(1)]>
%w1 = pir.parameter() {parameter_name = "w1"} : !dist.tensor<32x4xf32, #mesh, [replicate, shard(0)]>

%0 = pd_op.matmul(%x, %w0) : tensor<8x32xf32>
%1 = pd_op.relu(%0) : tensor<8x32xf32>
%2 = pd_op.matmul(%1, %w1) : tensor<8x4xf32>
%3 = pd_op.subtract(%2, %y) : tensor<8x4xf32>
%4 = pd_op.square(%3) : tensor<8x4xf32>
%all = pd_op.full_int_array() {value = []} : tensor<0xi64>
%loss = pd_op.mean(%4, %all) : tensor<f32>
pir.shadow_output(%loss) {output_name = "loss"}
