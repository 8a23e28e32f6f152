// RUN: ROUNDTRIP

// Reductions, and their in-place forms.
%x = pd_op.data() {name = "x"} : tensor<4x2xf32>
%max = pd_op.all_reduce(%x) {reduce_type = 1, ring_id = 3} : tensor<4x2xf32>
%min_ = pd_op.all_reduce_(%x) {reduce_type = 2, ring_id = 3} : tensor<4x2xf32>

// CHECK:      pd_op.all_reduce(%x) {reduce_type = 1, ring_id = 3} : tensor<4x2xf32>
// CHECK-NEXT: pd_op.all_reduce_(%x) {reduce_type = 2, ring_id = 3} : tensor<4x2xf32>

// Collectives that move rows.
%gathered = pd_op.all_gather(%x) {nranks = 4, ring_id = 1} : tensor<16x2xf32>
%scattered = pd_op.reduce_scatter(%x) {nranks = 4, ring_id = 1} : tensor<1x2xf32>
%swapped = pd_op.all_to_all(%x) {ring_id = 1} : tensor<4x2xf32>
%copied = pd_op.broadcast(%x) {ring_id = 1, root = 2} : tensor<4x2xf32>
%copied_ = pd_op.broadcast_(%x) {ring_id = 1, root = 2} : tensor<4x2xf32>

// CHECK:      pd_op.all_gather(%x) {nranks = 4, ring_id = 1} : tensor<16x2xf32>
// CHECK-NEXT: pd_op.reduce_scatter(%x) {nranks = 4, ring_id = 1} : tensor<1x2xf32>
// CHECK-NEXT: pd_op.all_to_all(%x) {ring_id = 1} : tensor<4x2xf32>
// CHECK-NEXT: pd_op.broadcast(%x) {ring_id = 1, root = 2} : tensor<4x2xf32>
// CHECK-NEXT: pd_op.broadcast_(%x) {ring_id = 1, root = 2} : tensor<4x2xf32>

// Sends and receives.
pd_op.send_v2(%x) {peer = 1, ring_id = 2}
%received = pd_op.recv_v2() {dtype = "float32", out_shape = [4, 2], peer = 1, ring_id = 2} : tensor<4x2xf32>
pd_op.p_send(%received) {dynamic_shape = true, peer = 3, ring_id = 2}
%any_rows = pd_op.p_recv() {dynamic_shape = true, peer = 3, ring_id = 2} : tensor<?x2xf32>

// CHECK:      pd_op.send_v2(%x) {peer = 1, ring_id = 2}
// CHECK-NEXT: [[received:%[0-9]+]] = pd_op.recv_v2() {dtype = "float32", out_shape = [4, 2], peer = 1, ring_id = 2} : tensor<4x2xf32>
// CHECK-NEXT: pd_op.p_send([[received]]) {dynamic_shape = true, peer = 3, ring_id = 2}
// CHECK-NEXT: pd_op.p_recv() {dynamic_shape = true, peer = 3, ring_id = 2} : tensor<?x2xf32>

// The older names.
%c_gathered = pd_op.c_allgather(%x) {nranks = 2, ring_id = 3, use_calc_stream = false} : tensor<8x2xf32>
%c_scattered = pd_op.c_reducescatter(%x) {nranks = 2, ring_id = 3} : tensor<2x2xf32>
%c_sum = pd_op.c_allreduce_sum(%x) {ring_id = 3} : tensor<4x2xf32>
%c_sum_ = pd_op.c_allreduce_sum_(%x) {use_model_parallel = true} : tensor<4x2xf32>
%c_max = pd_op.c_allreduce_max(%x) {ring_id = 3} : tensor<4x2xf32>
%c_max_ = pd_op.c_allreduce_max_(%x) {use_model_parallel = true} : tensor<4x2xf32>
%c_min = pd_op.c_allreduce_min(%x) {ring_id = 3} : tensor<4x2xf32>
%c_min_ = pd_op.c_allreduce_min_(%x) {use_model_parallel = true} : tensor<4x2xf32>
%c_prod = pd_op.c_allreduce_prod(%x) {ring_id = 3} : tensor<4x2xf32>
%c_prod_ = pd_op.c_allreduce_prod_(%x) {use_model_parallel = true} : tensor<4x2xf32>
%c_avg = pd_op.c_allreduce_avg(%x) {ring_id = 3} : tensor<4x2xf32>
%c_avg_ = pd_op.c_allreduce_avg_(%x) {use_model_parallel = true} : tensor<4x2xf32>

// CHECK:      pd_op.c_allgather(%x) {nranks = 2, ring_id = 3, use_calc_stream = false} : tensor<8x2xf32>
// CHECK-NEXT: pd_op.c_reducescatter(%x) {nranks = 2, ring_id = 3} : tensor<2x2xf32>
// CHECK-NEXT: pd_op.c_allreduce_sum(%x) {ring_id = 3} : tensor<4x2xf32>
// CHECK-NEXT: pd_op.c_allreduce_sum_(%x) {use_model_parallel = true} : tensor<4x2xf32>
// CHECK-NEXT: pd_op.c_allreduce_max(%x) {ring_id = 3} : tensor<4x2xf32>
// CHECK-NEXT: pd_op.c_allreduce_max_(%x) {use_model_parallel = true} : tensor<4x2xf32>
// CHECK-NEXT: pd_op.c_allreduce_min(%x) {ring_id = 3} : tensor<4x2xf32>
// CHECK-NEXT: pd_op.c_allreduce_min_(%x) {use_model_parallel = true} : tensor<4x2xf32>
// CHECK-NEXT: pd_op.c_allreduce_prod(%x) {ring_id = 3} : tensor<4x2xf32>
// CHECK-NEXT: pd_op.c_allreduce_prod_(%x) {use_model_parallel = true} : tensor<4x2xf32>
// CHECK-NEXT: pd_op.c_allreduce_avg(%x) {ring_id = 3} : tensor<4x2xf32>
// CHECK-NEXT: pd_op.c_allreduce_avg_(%x) {use_model_parallel = true} : tensor<4x2xf32>
