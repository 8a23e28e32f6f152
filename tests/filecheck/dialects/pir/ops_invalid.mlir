// RUN: pir-opt --split-input-file --verify-diagnostics %s

// expected-error @below {{pir.parameter needs a string attribute 'parameter_name'}}
%out = pir.parameter() : tensor<2xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2xf32>
// expected-error @below {{pir.shadow_output needs a string attribute 'output_name'}}
pir.shadow_output(%x)

// -----

// In the operands.
%x = pd_op.data() {name = "x"} : tensor<2xf32>
%list = pir.combine(%x) : !pir.list<[tensor<2xf32>]>
// expected-error @below {{a list cannot hold a list}}
%out = pir.combine(%list) : !pir.list<[tensor<2xf32>]>

// -----

// In the type.
// expected-error @below {{a list cannot hold a list}}
%out = pir.combine() : !pir.list<[!pir.list<[tensor<2xf32>]>]>

// -----

%x = pd_op.data() {name = "x"} : tensor<2xf32>
// expected-error @below {{takes one list}}
%out = pir.split(%x) : tensor<2xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2xf32>
%list = pir.combine(%x) : !pir.list<[tensor<2xf32>]>
// expected-error @below {{index 1 is out of range for a list of 1}}
%out = pir.slice(%list) {index = 1} : tensor<2xf32>

// -----

// expected-error @below {{result 0 is declared as 2xf32}}
%out = pir.null() : tensor<2xf32>

// -----

// No layouts.
%x = pd_op.data() {name = "x"} : tensor<2xf32>
// expected-error @below {{src and dst should be layouts of one tensor}}
%out = pir.exchange(%x) {dst = 1, src = 0} : tensor<2xf32>

// -----

// Two global shapes.
#mesh = #dist.mesh<[dp = 2]>
#src = #dist.layout<4xf32, #mesh, [shard(0)]>
#dst = #dist.layout<6xf32, #mesh, [replicate]>
%x = pd_op.data() {name = "x"} : tensor<2xf32>
// expected-error @below {{src and dst should be layouts of one tensor}}
%out = pir.exchange(%x) {dst = #dst, src = #src} : tensor<6xf32>

// -----

#mesh = #dist.mesh<[dp = 2]>
#src = #dist.layout<4xf32, #mesh, [shard(0)]>
#dst = #dist.layout<4xf32, #mesh, [replicate]>
%x = pd_op.data() {name = "x"} : tensor<2xf32>
// expected-error @below {{takes one operand and has one result}}
%out = pir.exchange(%x, %x) {dst = #dst, src = #src} : tensor<4xf32>
