// RUN: ROUNDTRIP

%x = pd_op.data() {name = "x"} : tensor<4xf32>
%0 = pd_op.all_gather(%x) {async_op = true, nranks = 2} : tensor<8xf32>
%1 = pir.wait(%0, %x) : tensor<8xf32>

// CHECK: pir.wait(%0, %x) : tensor<8xf32>
