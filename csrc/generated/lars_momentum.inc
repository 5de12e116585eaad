// Generated from the rule lars_momentum. Do not edit.
namespace fusedopt {

struct Stage0 : StageDefaults {
  static constexpr unsigned kReads = 0b11;  // param, grad
  static constexpr unsigned kHoldsSigned = 0b100;  // momentum_buffer
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 3;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;

  struct Coefficients {
    float grad_factor_;
  };

  static FUSEDOPT_INLINE void per_tensor(const Scalars& tensor, Coefficients& k) {
    const double max_grad_norm_ = tensor.option(1);
    const double grad_norm_ = tensor.grad_norm();
    const double padded_norm_ = grad_norm_ + 1e-06;
    const double clip_ = select(max_grad_norm_ != 0.0, select(padded_norm_ <= max_grad_norm_, 1.0, select(max_grad_norm_ < padded_norm_, max_grad_norm_ / padded_norm_, 0.0)), 1.0);
    const double tensor_grad_norm_ = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm_ = tensor.option(3);
    const double padded_norm_2_ = tensor_grad_norm_ + 1e-06;
    const double own_clip_ = select(padded_norm_2_ <= max_tensor_grad_norm_, 1.0, select(max_tensor_grad_norm_ < padded_norm_2_, max_tensor_grad_norm_ / padded_norm_2_, 0.0));
    const double clip_2_ = select(max_tensor_grad_norm_ != 0.0, select((own_clip_ < clip_) || (own_clip_ != own_clip_), own_clip_, clip_), clip_);
    const double maximize_ = tensor.option(2);
    const double grad_scale_ = tensor.option(0);
    const double grad_factor_ = select(maximize_ != 0.0, clip_2_ * -1.0, clip_2_) / grad_scale_;
    k.grad_factor_ = float(grad_factor_);
  }

  static FUSEDOPT_INLINE void elementwise(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats param_ = x[0];
    const Floats grad_ = x[1];
    const Floats scaled_grad_ = grad_ * k.grad_factor_;
    terms[0] = param_ * param_;
    terms[1] = scaled_grad_ * scaled_grad_;
  }
};

struct Stage1 : StageDefaults {
  static constexpr unsigned kReads = 0b111;  // param, grad, momentum_buffer
  static constexpr unsigned kWrites = 0b101;  // param, momentum_buffer
  static constexpr unsigned kHoldsSigned = 0b100;  // momentum_buffer
  static constexpr int kSlots = 3;

  struct Coefficients {
    float grad_factor_;
    float decay_;
    bool has_decay_;
    float trust_ratio_;
    float momentum_;
    float gain_;
    bool first_step_;
    bool has_nesterov_;
    float lr_;
  };

  static FUSEDOPT_INLINE void per_tensor(const Scalars& tensor, Coefficients& k) {
    const double max_grad_norm_ = tensor.option(1);
    const double grad_norm_ = tensor.grad_norm();
    const double tensor_grad_norm_ = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm_ = tensor.option(3);
    const double maximize_ = tensor.option(2);
    const double grad_scale_ = tensor.option(0);
    const double value_ = tensor.sum(0);
    const double value_2_ = tensor.sum(1);
    const double param_norm_ = root(value_);
    const double g_norm_ = root(value_2_);
    const double weight_decay_ = tensor.option(4);
    const double always_adapt_ = tensor.option(5);
    const bool adapts_ = (((weight_decay_ != 0.0) || (always_adapt_ != 0.0)) && (param_norm_ != 0.0)) && (g_norm_ != 0.0);
    const double trust_coefficient_ = tensor.option(6);
    const double eps_ = tensor.option(7);
    const double ratio_ = trust_coefficient_ * param_norm_ / (g_norm_ + weight_decay_ * param_norm_ + eps_);
    const double lr_ = tensor.option(8);
    const double clipped_ratio_ = select(lr_ <= ratio_, 1.0, ratio_ / lr_);
    const double trust_clip_ = tensor.option(9);
    const double trust_ratio_ = select(adapts_, select(trust_clip_ != 0.0, clipped_ratio_, ratio_), 1.0);
    const double decay_ = select(adapts_, weight_decay_, 0.0);
    const double padded_norm_ = grad_norm_ + 1e-06;
    const double clip_ = select(max_grad_norm_ != 0.0, select(padded_norm_ <= max_grad_norm_, 1.0, select(max_grad_norm_ < padded_norm_, max_grad_norm_ / padded_norm_, 0.0)), 1.0);
    const double padded_norm_2_ = tensor_grad_norm_ + 1e-06;
    const double own_clip_ = select(padded_norm_2_ <= max_tensor_grad_norm_, 1.0, select(max_tensor_grad_norm_ < padded_norm_2_, max_tensor_grad_norm_ / padded_norm_2_, 0.0));
    const double clip_2_ = select(max_tensor_grad_norm_ != 0.0, select((own_clip_ < clip_) || (own_clip_ != own_clip_), own_clip_, clip_), clip_);
    const double grad_factor_ = select(maximize_ != 0.0, clip_2_ * -1.0, clip_2_) / grad_scale_;
    const double step_ = tensor.step();
    const bool first_step_ = step_ == 1.0;
    const double dampening_ = tensor.option(10);
    const double gain_ = 1.0 - dampening_;
    const double momentum_ = tensor.option(11);
    const double nesterov_ = tensor.option(12);
    k.grad_factor_ = float(grad_factor_);
    k.decay_ = float(decay_);
    k.has_decay_ = decay_ != 0.0;
    k.trust_ratio_ = float(trust_ratio_);
    k.momentum_ = float(momentum_);
    k.gain_ = float(gain_);
    k.first_step_ = first_step_;
    k.has_nesterov_ = nesterov_ != 0.0;
    k.lr_ = float(lr_);
  }

  static FUSEDOPT_INLINE void elementwise(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats grad_ = x[1];
    const Floats scaled_grad_ = grad_ * k.grad_factor_;
    const Floats param_ = x[0];
    const Floats d_ = k.trust_ratio_ * select(k.has_decay_, scaled_grad_ + k.decay_ * param_, scaled_grad_);
    const Floats momentum_buffer_ = x[2];
    const Floats new_momentum_buffer_ = select(k.first_step_, d_, k.momentum_ * momentum_buffer_ + k.gain_ * d_);
    const Floats d_2_ = select(k.has_nesterov_, d_ + k.momentum_ * new_momentum_buffer_, new_momentum_buffer_);
    const Floats new_param_ = param_ - k.lr_ * d_2_;
    x[0] = new_param_;
    x[2] = new_momentum_buffer_;
  }
};

FUSEDOPT_STAGE_KERNELS(Stage0, fusedopt_lars_momentum_per_tensor_0, fusedopt_lars_momentum_elementwise_0)
FUSEDOPT_STAGE_KERNELS(Stage1, fusedopt_lars_momentum_per_tensor_1, fusedopt_lars_momentum_elementwise_1)

}  // namespace fusedopt
