// RUN: ROUNDTRIP

%x = pd_op.data() {name = "x"} : tensor<4x2xf32>
%w = pir.parameter() {on_host = true, parameter_name = "w"} : tensor<2xf32>
%y = pir.tiled(%x) {count = 2, dims = [0]} : tensor<4x2xf32> ({
  %0 = pd_op.tanh(%x) : tensor<4x2xf32>
  pir.yield(%0)
})
%leaving = pir.offload(%y) {async_op = true} : tensor<4x2xf32>
%away = pir.wait(%leaving, %y) : tensor<4x2xf32>
%coming = pir.fetch(%w) {async_op = true} : tensor<2xf32>
%copy = pir.wait(%coming) : tensor<2xf32>
%started, %written = pir.write_back_(%copy, %w) {async_op = true} : tensor<0xf32>, tensor<2xf32>
%done = pir.wait(%started, %copy) : tensor<0xf32>

// CHECK: pir.tiled(%x) {count = 2, dims = [0]} : tensor<4x2xf32> ({
// CHECK: pir.offload(%{{.*}}) {async_op = true} : tensor<4x2xf32>
// CHECK: pir.fetch(%w) {async_op = true} : tensor<2xf32>
// CHECK: pir.write_back_(%{{.*}}, %w) {async_op = true} : tensor<0xf32>, tensor<2xf32>
